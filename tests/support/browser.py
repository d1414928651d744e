"""The web console in real Chromium."""

import re
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.external import program
from tests.support.netnode import post

MARKUP = "</textarea><img src=x id=injected><script>alert(1)</script> &amp; \"é'"
PHONE = {"width": 360, "height": 740}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
# Chromium logs the status of a refusal, and each try to reach a daemon that has stopped.
_EXPECTED = re.compile("status of 4(0[0349]|13)|net::ERR_")

expect.set_options(timeout=30_000)


@contextmanager
def open_chromium():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_QUIET)


@contextmanager
def signing_in(browser):
    """Gives a function that signs in to a daemon's console, and returns the page.

    No page may log an error, which a violation of the content security policy is, or make a request
    to any other address.
    """
    contexts, errors = [], []

    def note(message):
        is_expected = "/c/" in message.location["url"] and _EXPECTED.search(message.text)
        if message.type in ("error", "warning") and not is_expected:
            errors.append(message.text)

    def sign_in(daemon, owner=None, **options):
        url = post(daemon, "/v1/console/login", **({"owner": owner} if owner else {}))["url"]
        origin = url.partition("login/")[0]
        contexts.append(context := browser.new_context(**options))
        context.on("console", note)
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("request", lambda sent: sent.url.startswith(origin) or errors.append(sent.url))
        page = context.new_page()
        policy = page.goto(url).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        return page

    try:
        yield sign_in
    finally:
        for context in contexts:
            context.close()
    assert errors == [], errors


def press(page, name, role="button", within=None):
    """Click a button or a link that leads to another page, or to a refusal."""
    with page.expect_navigation():
        (within or page).get_by_role(role, name=name).first.click()
    assert page.locator("#injected").count() == 0


def confirm(page, name, *consequences, within=None):
    """Click a button that asks first, check what its question says, and agree."""
    (within or page).get_by_role("button", name=name).first.click()
    for consequence in consequences:
        expect(page.get_by_role("dialog")).to_contain_text(consequence)
    assert_fits_a_phone(page)
    with page.expect_navigation():
        page.locator("#confirmed").click()


def go(page, tab):
    press(page, tab, "link", page.locator("#tabs"))


def assert_fits_a_phone(page):
    usual = page.viewport_size
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.set_viewport_size(usual)
