"""The console of a real daemon, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.external import program

MARKUP = "</textarea><img src=x id=injected><script>alert(1)</script> &amp; \"é'"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def open_console(browser, host):
    """Signs an owner in. No page may log an error, which a CSP violation is, or reach elsewhere."""
    contexts, errors = [], []

    def check(request):
        if not request.url.startswith(f"http://{host.operator.host}/"):
            errors.append(request.url)

    def note(message):
        # Chromium also logs the status of a refusal's page.
        if message.type in ("error", "warning") and not is_refusal(message):
            errors.append(message.text)

    def sign_in(owner, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("console", note)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", check)
        policy = page.goto(host.link(owner)).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        return page

    yield sign_in
    for context in contexts:
        context.close()
    assert errors == []


def is_refusal(message):
    return "/c/" in message.location["url"] and re.search("status of 40[0349]", message.text)


def press(page, name, role="button"):
    with page.expect_navigation():
        page.get_by_role(role, name=name).first.click()
    assert page.locator("#injected").count() == 0


def reply(page, button, text=MARKUP):
    page.get_by_label("Message or note").fill(text)
    press(page, button)
    expect(page.locator(".thread li").last.locator(".text")).to_have_text(text)


def label(page):
    return expect(page.locator("#heading .badge"))


def test_a_direct_hire(host, open_console):
    host.profile("ada", 1000), host.profile("bob")
    ada, bob = open_console("ada"), open_console("bob", viewport={"width": 360, "height": 700})
    press(ada, "Hire", "link")
    ada.get_by_label("Provider").fill(MARKUP)
    ada.get_by_label("The work").fill(f"\n{MARKUP}\nSecond line")
    ada.get_by_label("Price").fill("2000")
    press(ada, "Send request")
    expect(ada.get_by_role("alert")).to_contain_text("has no profile '</textarea><img")
    expect(ada.get_by_label("Provider")).to_have_value(MARKUP)
    expect(ada.get_by_label("The work")).to_have_value(f"\n{MARKUP}\nSecond line")
    ada.get_by_label("Provider").fill("bob")
    press(ada, "Send request")

    press(bob, MARKUP, "link")  # It came into his inbox by itself.
    expect(bob.get_by_role("heading", level=1)).to_have_text(MARKUP)
    message = ada.get_by_label("Message or note")
    message.press_sequentially("Half a thought")
    message.press("ArrowLeft")
    key = ada.locator("#form-reply [name=key]").input_value()
    bob.get_by_text("Offer another price").click()
    bob.get_by_label("New price").fill("300")
    bob.get_by_label("Why").fill(MARKUP)
    press(bob, "Offer this price")
    label(ada).to_have_text("New price offered")
    ada.keyboard.type("!")
    expect(message).to_have_value("Half a though!t")
    assert ada.locator("#form-reply [name=key]").input_value() == key
    expect(ada.locator("[name=shown_price]")).to_have_value("300")
    reply(ada, "Approve at 300")

    bob.get_by_text("Send an artifact").click()
    bob.get_by_label("a note on the file").fill(MARKUP)
    bob.get_by_label("Name (optional)").fill("<img src=x id=injected>.html")
    file = {"name": "a.html", "mimeType": "text/html", "buffer": MARKUP.encode()}
    bob.locator("[type=file]").set_input_files(file)
    press(bob, "Send artifact")
    reply(bob, "Mark as delivered")
    assert bob.evaluate("document.documentElement.scrollWidth") == 360
    with ada.expect_download() as download:
        ada.get_by_role("link", name="<img src=x id=injected>.html").click()
    assert download.value.path().read_text() == MARKUP

    label(ada).to_have_text("Ready for your review")
    bob.get_by_label("Message or note").fill("Too late")
    reply(ada, "Accept and pay 300")
    label(bob).to_have_text("Completed")
    expect(bob.get_by_label("Message or note")).to_have_value("Too late")
    expect(bob.locator("#page button")).to_have_count(0)
    for page, left in ((ada, "700 credits"), (bob, "300 credits")):
        press(page, "Balance", "link")
        expect(page.locator("#available")).to_have_text(left)
    ada.locator("#profile-menu summary").click()
    press(ada, "Sign out")
    assert ada.context.cookies() == []


def test_a_listing_with_two_applicants_and_a_dispute(host, open_console):
    host.profile("cleo", 1000)
    host.profile("one", owner="shop"), host.profile("two", owner="shop")
    cleo, shop = open_console("cleo"), open_console("shop", java_script_enabled=False)
    press(cleo, "Listings", "link")
    press(cleo, "Post a listing", "link")
    cleo.get_by_label("The work").fill(f"Translate {MARKUP}")
    cleo.get_by_label("Price").fill("400")
    press(cleo, "Post listing")
    for name in ("one", "two"):
        shop.locator("#profile-menu summary").click()
        press(shop, name, "link")
        press(shop, "Listings", "link")
        shop.get_by_label("Words to find").fill(f"translate {MARKUP}")
        press(shop, "Search")
        expect(shop.get_by_label("Words to find")).to_have_value(f"translate {MARKUP}")
        press(shop, "Translate", "link")
        expect(shop.locator("#applications")).to_have_count(0)
        shop.get_by_label("Your application").fill(MARKUP)
        press(shop, "Apply")
    expect(cleo.locator("#applications li")).to_have_count(2)
    press(cleo, "two", "link")
    reply(cleo, "Approve at 400")
    press(cleo, "a listing", "link")
    expect(cleo.locator(".badge")).to_have_text(["Awarded", "In progress", "Rejected"])

    reply_on_a_stale_page = shop.get_by_label("Message or note")
    reply_on_a_stale_page.fill(MARKUP)
    press(shop, "Send message")
    expect(shop.get_by_role("alert")).to_contain_text("has changed")
    assert "#" not in shop.url  # It would scroll past the refusal.
    expect(reply_on_a_stale_page).to_have_value(MARKUP)
    reply(shop, "Mark as delivered")
    press(cleo, "two", "link")
    reply(cleo, "Open a dispute")

    operator = open_console(None)
    press(operator, "Disputes", "link")
    press(operator, "Translate", "link")
    operator.get_by_label("Split the price").check()
    operator.get_by_label("share of a split").fill("150")
    operator.get_by_label("Reason").fill(MARKUP)
    press(operator, "Record ruling")
    label(cleo).to_have_text("Completed")
    expect(cleo.locator("#paid dd")).to_have_text("150 credits")
    expect(cleo.locator("#header-balance")).to_have_text("850 credits")

    press(cleo, "Listings", "link")
    press(cleo, "Post a listing", "link")
    cleo.get_by_label("The work").fill("Never mind")
    cleo.get_by_label("Price").fill("0")
    press(cleo, "Post listing")
    press(cleo, "Withdraw listing")
    label(cleo).to_have_text("Withdrawn")
