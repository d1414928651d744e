"""The market's pages of a real daemon, in real Chromium."""

from functools import partial

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, assert_fits_a_phone, confirm, go, press
from tests.support.chain import USDC
from tests.support.netnode import get, post


@pytest.fixture
def open_console(sign_in, host):
    return partial(sign_in, host)


def reply(page, button, *consequences, text=MARKUP):
    page.get_by_label("Message or note").fill(text)
    confirm(page, button, *consequences) if consequences else press(page, button)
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
    expect(ada.locator("#shortfall")).to_contain_text("You need 1,000 credits more")

    press(bob, MARKUP, "link")  # It came into his inbox by itself.
    expect(bob.get_by_role("heading", level=1)).to_have_text(MARKUP)
    label(bob).to_have_text("Awaiting the client's funds")
    expect(bob.locator("#do-approve")).to_have_count(0)
    message = ada.get_by_label("Message or note")
    message.press_sequentially("Half a thought")
    message.press("ArrowLeft")
    key = ada.locator("#form-reply [name=key]").input_value()
    bob.get_by_text("Offer other terms").click()
    bob.get_by_label("New price").fill("300")
    bob.get_by_label("New time allowed").fill("1.5")
    bob.get_by_label("Why").fill(MARKUP)
    press(bob, "Send this offer")
    label(ada).to_have_text("New price offered")
    ada.keyboard.type("!")
    expect(message).to_have_value("Half a though!t")
    assert ada.locator("#form-reply [name=key]").input_value() == key
    expect(ada.locator("[name=shown_price]")).to_have_value("300")
    expect(ada.locator("#time dd")).to_have_text("1 day and 12 hours")
    reply(ada, "Approve at 300")

    expect(bob.locator("#deadline")).to_contain_text("The work is due on")
    press(bob, "Mark as delivered")
    expect(bob.get_by_role("alert")).to_contain_text("no artifact needs a text")
    large = MARKUP * 30_000
    files = ("<img src=x id=injected>.html", large), ("Shot 9.41\u202fAM.png", "")
    bob.get_by_label("Files").set_input_files(
        [{"name": name, "mimeType": "text/html", "buffer": text.encode()} for name, text in files]
    )
    reply(bob, "Mark as delivered")
    assert bob.evaluate("document.documentElement.scrollWidth") == 360
    with ada.expect_download() as download:
        ada.get_by_role("link", name="<img src=x id=injected>.html").click()
    assert download.value.path().read_text() == large
    expect(ada.locator(".artifact")).to_have_count(2)

    label(ada).to_have_text("Ready for your review")
    bob.get_by_label("Message or note").fill("Too late")
    reply(ada, "Accept and pay 300", "bob is paid 300 credits")
    label(bob).to_have_text("Completed")
    expect(bob.get_by_label("Message or note")).to_have_value("Too late")
    expect(bob.locator("#page button")).to_have_count(0)
    for page, left in ((ada, "700 credits"), (bob, "300 credits")):
        press(page, "Balance", "link")
        expect(page.locator("#available")).to_have_text(left)
        expect(page.locator("tbody tr").first).to_contain_text("</textarea><img")
        expect(page.locator("tbody td").nth(3)).to_have_text(left.split()[0])
        assert_fits_a_phone(page)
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
    press(cleo, MARKUP, "link")  # The list shows each pitch, and the latest comes first.
    reply(cleo, "Approve at 400", "Award the listing to two?")
    press(cleo, "a listing", "link")
    expect(cleo.locator(".badge")).to_have_text(["Awarded", "In progress", "Rejected"])

    reply_on_a_stale_page = shop.get_by_label("Message or note")
    reply_on_a_stale_page.fill(MARKUP)
    press(shop, "Send message")
    expect(shop.get_by_role("alert")).to_contain_text("has changed")
    assert "#" not in shop.url  # It would scroll past the refusal.
    expect(reply_on_a_stale_page).to_have_value(MARKUP)
    reply(shop, "Mark as delivered")
    press(cleo, MARKUP, "link")
    reply(cleo, "Open a dispute", "400 credits stays on hold")

    operator = open_console(None)
    press(operator, "Disputes", "link")
    press(operator, "Translate", "link")
    operator.get_by_label("Split the price").check()
    operator.get_by_label("share of a split").fill("150")
    operator.get_by_label("Reason").fill(MARKUP)
    confirm(operator, "Record ruling", "two gets 150 credits, and cleo gets back 250 credits")
    expect(cleo.locator(".thread li").last).to_contain_text("the price is split · two gets 150")
    label(cleo).to_have_text("Completed")
    expect(cleo.locator("#paid dd")).to_have_text("150 credits")
    expect(cleo.locator("#header-balance")).to_have_text("850 credits")

    press(cleo, "Listings", "link")
    press(cleo, "Post a listing", "link")
    cleo.get_by_label("The work").fill("Never mind")
    cleo.get_by_label("Price").fill("0")
    press(cleo, "Post listing")
    confirm(cleo, "Withdraw listing")
    label(cleo).to_have_text("Withdrawn")


def test_a_member_finds_hires_and_rates_at_a_peers_market_in_a_token(
    chain, facilitator, daemons, sign_in
):
    host = daemons("host").use_chain(chain, chain.wallet(10**7), facilitator).with_console()
    member = daemons("member").use_chain(chain).with_console()
    host.market, member.peers = USDC, [host.as_peer()]
    post(host.start(), "/v1/market/add_profile", name="poet")
    post(member.start(), "/v1/market/add_profile", name="cafe", at="host")
    post(member, "/v1/market/use", at="host", **{"as": "cafe"})
    poet, cafe = sign_in(host, "poet"), sign_in(member, color_scheme="dark")
    go(poet, "Providers")
    press(poet, "poet", "link", poet.locator("#providers"))
    poet.get_by_label("Description").fill(f"Limericks {MARKUP}")
    press(poet, "Save description")

    go(cafe, "Providers")
    cafe.get_by_label("Name, skill or service").fill("limer")
    press(cafe, "Search")
    expect(cafe.locator("#providers li")).to_have_count(1)
    assert_fits_a_phone(cafe)
    press(cafe, "poet", "link")
    press(cafe, "Hire poet", "link")
    cafe.get_by_label("The work").fill("An ode")
    cafe.get_by_label("Price").fill("1.25")
    brief = {"name": "brief.txt", "mimeType": "text/plain", "buffer": b"x" * 700_000}
    cafe.get_by_label("Files").set_input_files(brief)
    press(cafe, "Send request")
    expect(cafe.locator("#shortfall")).to_contain_text("market fund AMOUNT --as cafe --at host")
    assert_fits_a_phone(cafe)
    with cafe.expect_download() as download:
        cafe.get_by_role("link", name="brief.txt").click()
    assert download.value.path().read_bytes() == brief["buffer"]
    post(host, "/v1/market/deposit", name="cafe", amount="2000000")
    go(cafe, "Inbox")
    expect(cafe.locator("#empty")).to_be_visible()

    go(poet, "Inbox")
    press(poet, "An ode", "link")
    reply(poet, "Approve at 1.25")
    expect(cafe.locator("#tasks .unread")).to_have_count(1)
    expect(cafe.locator("#tab-inbox .count")).to_have_text("1")
    reply(poet, "Mark as delivered")
    press(cafe, "An ode", "link")
    expect(cafe.locator("#thread .badge")).to_have_text(["New", "New"])
    reply(cafe, "Accept and pay", "poet is paid 1.25 USDC")
    cafe.get_by_label("4 of 5").check()
    confirm(cafe, "Send rating", "cannot be changed")
    press(cafe, "poet", "link", cafe.locator("#about"))
    expect(cafe.locator("#rating")).to_contain_text("4.0 from 1 rating")
    assert get(host, "/v1/market/balance", **{"as": "poet"})["available"] == "1250000"

    host.stop()
    assert cafe.goto(cafe.url.partition("/providers")[0] + "/overview").status == 200
