"""The operator's pages of nodes that have no market, in real Chromium and with mock money."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support import browser as chromium
from tests.support.browser import MARKUP, confirm, go, press
from tests.support.daemon import MOCK, Daemon, eventually, service
from tests.support.netnode import get, post


def function(name, price, **keys):
    entry = service(name, price, function=f"sample_service.py:{name}", **keys)
    del entry["worker"]
    return entry


@pytest.fixture
def pair(tmp_path_factory):
    """Each test has nodes of its own, because the pages count every sale and purchase."""
    root = tmp_path_factory.mktemp("operator")
    with closing(Daemon(root / "seller")) as seller, closing(Daemon(root / "buyer")) as buyer:
        shutil.copy(Path(__file__).with_name("sample_service.py"), seller.directory)
        about = "Translates a text, with your own glossary."
        seller.services = [
            service("summarize", 2500, description="Summarizes a text.", max_in_flight=64),
            service("audit", 4000, description="Audits a contract."),
            service("brief", 10, retention_secs=1, reservation_retention_secs=1),
            function("translate", 1200, typed=True, description=about),
            function("broken", 100),
        ]
        seller.node["name"] = "acme-gpu"
        seller.peers, buyer.peers = [buyer.as_peer()], [seller.as_peer()]
        buyer.spend = [
            {**MOCK, "max_per_task": "5000", "max_per_day": "900000", "approve_above": "3000"}
        ]
        seller.with_console().start(), buyer.with_console().start()
        yield seller, buyer
        assert "Traceback" not in buyer.log()
        assert post(seller, "/v1/verify")["problems"] == post(buyer, "/v1/verify")["problems"] == []


def buy(buyer, name, prompt, task_id, wait=True):
    order = {"peer": "seller", "service": name, "prompt": prompt, "task_id": task_id}
    return post(buyer, "/v1/buy", **order, wait=wait)


def sale(seller, task_id):
    return get(seller, "/v1/tasks/show", owner="buyer", task_id=task_id)


def search(page, words):
    page.get_by_role("searchbox").fill(words)
    press(page, "Search")


def choose(page, name, option):
    with page.expect_navigation():
        page.get_by_label(name, exact=True).select_option(label=option)


def row(page, text):
    return page.locator("[id^=entry-]", has_text=text)


def test_a_form_from_a_schema_keeps_its_input_and_its_result_arrives(pair, sign_in, tmp_path):
    seller, buyer = pair
    page, selling = sign_in(buyer), sign_in(seller)
    go(page, "Browse")
    expect(page.locator("#offers li")).to_have_count(5)
    chromium.assert_fits_a_phone(page)
    search(page, "GLOSSARY")
    expect(page.locator("#offers li")).to_contain_text(["1,200 musd"])
    press(page, "translate", "link")
    (glossary := tmp_path / "my\u202fterms.txt").write_bytes(b"x" * (3 << 20))
    page.get_by_label("Text").fill(MARKUP)
    page.get_by_label("Language").select_option("German")
    page.get_by_label("Max words").fill("many")
    page.get_by_label("Formal").uncheck()
    page.get_by_label("Terms").fill("tea\npot")
    page.get_by_label("Glossary").set_input_files(glossary)
    press(page, "Buy for 1,200 musd")
    expect(page.get_by_role("alert")).to_have_text(
        "“Max words” must be a whole number, not 'many'."
    )
    chromium.assert_fits_a_phone(page)

    go(page, "Overview")
    page.go_back()
    page.reload()
    expect(page.get_by_label("Text")).to_have_value(MARKUP)
    page.wait_for_function("() => document.querySelector('[type=file]').files.length === 1")
    page.get_by_label("Max words").fill("1,000")
    page.get_by_role("button", name="Buy for").click()
    page.get_by_role("button", name="Go back").click()
    assert get(buyer, "/v1/orders", service="translate")["items"] == []
    confirm(page, "Buy for", "pays 1,200 musd to seller")

    start = "German 1000 False ['tea', 'pot']: "
    go(selling, "Sales")
    press(selling, MARKUP, "link")
    for side in (page, selling):
        expect(side.locator("#progress")).to_contain_text("40%")
        expect(side.locator("#output")).to_have_text(start)
        expect(side.locator("#input dd").first).to_have_text(MARKUP)
        chromium.assert_fits_a_phone(side)
    expect(selling.locator("#log")).to_contain_text("the model is loaded")
    (seller.marks / "translated").touch()
    page.get_by_label("Your answer").fill("Bavarian")
    chromium.assert_fits_a_phone(page)
    press(page, "Send answer")
    for side in (page, selling):
        expect(side.locator("#result pre")).to_contain_text(f"{start}{MARKUP} my")
        expect(side.locator("#result pre")).to_contain_text(f"terms.txt {3 << 20} Bavarian")
        with side.expect_download() as download:
            side.locator("#input a").click()
        assert download.value.path().read_bytes() == glossary.read_bytes()
    expect(page.locator("#sum-spent")).to_contain_text("1,200 musd")
    chromium.assert_fits_a_phone(page)
    go(page, "Browse")
    press(page, "translate", "link")
    expect(page.get_by_label("Text")).to_have_value("")


def test_a_failed_sale_shows_everything_and_a_retired_one_keeps_its_outcome(pair, sign_in):
    seller, buyer = pair
    buy(buyer, "broken", "Index the archive", "../a/b?#")
    buy(buyer, "brief", "fail", "soon-retired")
    page = sign_in(seller)
    go(page, "Sales")
    choose(page, "Status", "Failed")
    expect(page.locator("#entries .badge")).to_have_text(["Failed", "Failed"])
    search(page, "damag")
    expect(page.locator("#entries li")).to_have_count(1)
    press(page, "Index the archive", "link")
    expect(page.locator("#failure")).to_contain_text(f"It lacks {'many ' * 40}pages.")
    expect(page.locator("#log")).to_contain_text("sample_service.py")
    expect(page.locator("#input pre")).to_have_text("Index the archive")
    expect(page.locator("#timeline")).to_contain_text("Refunded 100 musd")
    expect(page.locator("#sum-earned dd")).to_have_text("0 musd")
    chromium.assert_fits_a_phone(page)

    eventually(lambda: sale(seller, "soon-retired")["state"] == "retired")
    listed = seller.task("soon-retired")
    assert (listed["state"], listed["outcome"]) == ("retired", "failed")
    assert listed["sold_at"] < listed["updated_at"]
    go(page, "Sales")
    expect(row(page, "soon-retired").locator(".badge")).to_have_text("Failed")
    shown = row(page, "soon-retired").locator("time")
    assert shown.evaluate("time => Date.parse(time.dateTime) / 1000") == listed["sold_at"]
    press(page, "soon-retired", "link")
    expect(page.locator("#input")).to_contain_text("were deleted")


def test_purchases_are_approved_and_denied_and_cancelled(pair, sign_in):
    seller, buyer = pair
    for name in ("lease", "loan", "will"):
        buy(buyer, "audit", f"Audit the {name}", name, wait=False)
    buy(buyer, "summarize", "sleep:600", "given-up", wait=False)
    page = sign_in(buyer)
    expect(page.locator("#tab-purchases .count")).to_have_text("3")
    press(page, "3 purchases are waiting for your approval", "link")
    row(page, "lease").get_by_role("checkbox").check()
    row(page, "loan").get_by_role("checkbox").check()
    page.reload()
    chromium.assert_fits_a_phone(page)
    confirm(page, "Approve and pay", "Approve 2 purchases?", "pays 8,000 musd")
    expect(page.locator("#notice")).to_have_text("Approved 8,000 musd for 2 purchases.")
    press(page, "Audit the will", "link")
    confirm(page, "Deny and pay nothing", "Nothing is paid")
    expect(page.locator("#heading .badge")).to_have_text("Denied")
    eventually(lambda: {"lease", "loan"} <= set(seller.runs()))

    go(page, "Purchases")
    chromium.assert_fits_a_phone(page)
    press(page, "sleep:600", "link")
    eventually(lambda: seller.runs()["given-up"])
    confirm(page, "Cancel and give up 2,500 musd", "the seller keeps 2,500 musd")
    expect(page.locator("#heading .badge")).to_have_text("Cancelled")
    assert sale(seller, "given-up")["charged"] == "2500" and not seller.runs()["will"]

    buy(buyer, "summarize", "sleep:601", "stopped", wait=False)
    eventually(lambda: seller.runs()["stopped"])
    selling = sign_in(seller, java_script_enabled=False)
    go(selling, "Sales")
    press(selling, "sleep:601", "link")
    press(selling, "Cancel and refund 2,500 musd")
    assert sale(seller, "stopped")["state"] == "running"
    press(selling, "Cancel and refund 2,500 musd")
    eventually(lambda: sale(seller, "stopped")["payment"] == "refunded")
    assert sale(seller, "stopped")["state"] == "cancelled"


def test_a_list_has_no_empty_last_page_and_leads_back(pair, sign_in):
    seller, buyer = pair
    page = sign_in(seller)
    go(page, "Sales")
    search(page, "paged")
    expect(page.locator("#empty")).to_have_text("No sale matches.")
    for number in range(50):
        buy(buyer, "summarize", f"Paged report {number}", f"paged-{number}")
    expect(page.locator("#entries li")).to_have_count(50)
    expect(page.locator("#pager")).to_have_count(0)
    buy(buyer, "summarize", "Paged report 50", "paged-50")
    press(page, "Older", "link")
    expect(page.locator("#entries .title")).to_have_text(["Paged report 0"])
    press(page, "Newer", "link")
    expect(page.locator("#entries .title").first).to_have_text("Paged report 50")
    page.get_by_label("Select all").check()
    confirm(page, "Refund the total", "Refund 50 sales?", "125,000 musd")
    choose(page, "Payment", "Paid")
    expect(page.locator("#entries .title")).to_have_text(["Paged report 0"])

    go(page, "Overview")
    expect(page.locator("#all-well")).to_be_visible()
    [earned] = get(seller, "/v1/status")["earnings"]
    expect(page.locator(".totals .earned dd")).to_have_text(f"{int(earned['total']):,} musd")
    expect(page.locator("#services .badge")).to_have_text(["Ready"] * 5)
    expect(page.locator("#peers .badge")).to_have_text(["Connected"])
    chromium.assert_fits_a_phone(page)


def test_what_a_crash_left_is_settled_and_a_restart_signs_out(pair, sign_in):
    seller, buyer = pair
    for number in range(4):
        buy(buyer, "summarize", f"sleep:70{number}", f"crash-{number}", wait=False)
    eventually(lambda: all(seller.runs()[f"crash-{number}"] for number in range(4)))
    before = sign_in(seller)
    go(before, "Sales")
    seller.kill()
    seller.start()
    expect(before.get_by_role("heading")).to_have_text("Signed out")
    assert "sleep" not in before.content()
    chromium.assert_fits_a_phone(before)

    page = sign_in(seller)
    expect(page.locator("#tab-unresolved .count")).to_have_text("4")
    chromium.assert_fits_a_phone(page)
    press(page, "4 sales are unresolved", "link")
    row(page, "sleep:701").get_by_role("checkbox").check()
    row(page, "sleep:702").get_by_text("Mark as completed and keep 2,500 musd…").click()
    row(page, "sleep:702").get_by_label("Result").fill(MARKUP)
    chromium.assert_fits_a_phone(page)
    post(seller, "/v1/tasks/refund", owner="buyer", task_id="crash-0")
    expect(page.locator("article")).to_have_count(3)
    confirm(page, "Refund the total", "Refund this sale?", "2,500 musd")
    expect(row(page, "sleep:702").get_by_label("Result")).to_have_value(MARKUP)
    confirm(page, "Mark as completed", "This node keeps 2,500 musd", within=row(page, "sleep:702"))
    expect(page.locator("article h3")).to_have_text(["sleep:703"])
    ended = [sale(seller, f"crash-{number}") for number in range(4)]
    assert [task["payment"] for task in ended] == ["refunded", "refunded", "settled", "settled"]
    assert ended[2]["result_ref"] == MARKUP

    buying = sign_in(buyer)
    go(buying, "Unresolved")
    lost = row(buying, "sleep:703")
    lost.get_by_text("Close and write off 2,500 musd…").click()
    lost.get_by_label("Note").fill("Unsent note")
    chromium.assert_fits_a_phone(buying)
    other_tab = buying.context.new_page()
    other_tab.goto(buying.url)
    expect(row(other_tab, "sleep:703").get_by_label("Note")).to_have_value("")
    other_tab.locator("#profile-menu summary").click()
    press(other_tab, "Sign out")
    expect(buying.get_by_role("heading")).to_have_text("Signed out")
    expect(buying.get_by_label("What you typed")).to_have_value("Unsent note")
    assert "sleep" not in buying.content()


def test_an_interrupted_hire_shows_its_client_and_price(daemons, sign_in):
    host = daemons("host", [service("summarize", 2500)]).with_console()
    host.market = {"agents": [{"profile": "bot", "service": "summarize"}]}
    post(host.start(), "/v1/market/add_profile", name="ann")
    post(host, "/v1/market/deposit", name="ann", amount="9000")
    hire = {"as": "ann", "provider": "bot", "text": "sleep:600", "price": "2500"}
    post(host, "/v1/market/hire", **hire)
    eventually(host.runs)
    host.kill()
    page = sign_in(host.start())
    for tab in ("Sales", "Unresolved"):
        go(page, tab)
        expect(row(page, "for ann")).to_contain_text("2,500 credits")
        chromium.assert_fits_a_phone(page)
    confirm_return = row(page, "for ann").get_by_text("Mark as failed and return 2,500 credits…")
    confirm_return.click()
    confirm(page, "Mark as failed", "goes back to the client")
    assert get(host, "/v1/market/balance", **{"as": "ann"})["available"] == "9000"
    go(page, "Sales")
    press(page, "Open the hire", "link")
    expect(page.get_by_role("heading", level=1)).to_have_text("sleep:600")
