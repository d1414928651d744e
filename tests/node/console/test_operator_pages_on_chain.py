"""The operator's pages in real Chromium, with a token on the local chain."""

from playwright.sync_api import expect

from tests.support import browser as chromium
from tests.support.browser import confirm, go, press
from tests.support.chain import USDC
from tests.support.daemon import eventually, service
from tests.support.netnode import get, post

TOO_LOW = {"success": False, "errorReason": "amount_too_low", "transaction": "", "network": ""}
HASH = "0x" + "ab" * 32


def test_a_payment_that_settles_a_refund_that_is_owed_and_a_stuck_payout(
    chain, facilitator, daemons, sign_in
):
    payer, wallet, member = chain.wallet(10**7), chain.wallet(10**7), chain.wallet()
    price = {**USDC, "amount": "0.25 USDC", "pay_to": wallet.address}
    seller = daemons("seller", [service("paid") | {"price": price}])
    seller.use_chain(chain, wallet, facilitator).with_console().market = USDC
    buyer = daemons("buyer").use_chain(chain, payer).with_console()
    buyer.peers = [seller.as_peer()]
    selling, buying = sign_in(seller.start()), sign_in(buyer.start())

    settling = facilitator.pause("settle")
    go(buying, "Browse")
    press(buying, "paid", "link")
    buying.get_by_label("Input").fill("A report")
    confirm(buying, "Buy for 0.25 USDC", "pays 0.25 USDC")
    go(selling, "Sales")
    expect(selling.locator("#entries .amount")).to_have_text("0.25 USDC Settling")
    press(selling, "A report", "link")
    for page in (buying, selling):
        expect(page.locator("#money .badge")).to_have_text("Settling")
        chromium.assert_fits_a_phone(page)
    settling.release()
    expect(buying.locator("#result pre")).to_have_text("A report")
    expect(selling.locator("#sum-earned dd")).to_have_text("0.25 USDC")
    expect(selling.locator("#timeline")).to_contain_text("Paid 0.25 USDC")
    assert chain.balances(payer, wallet) == [10**7 - 250_000, 10**7 + 250_000]

    facilitator.fail("settle", TOO_LOW, times=None)
    confirm(selling, "Refund 0.25 USDC", "cannot be undone")
    expect(selling.locator("#sum-refund-owed dd")).to_have_text("0.25 USDC")
    chromium.assert_fits_a_phone(selling)
    post(seller, "/v1/market/add_profile", name="ann")
    post(seller, "/v1/market/deposit", name="ann", amount="3000000")
    for amount in ("1250000", "1500000"):
        post(seller, "/v1/market/withdraw", **{"as": "ann"}, amount=amount, to=member.address)
    go(selling, "Overview")
    expect(selling.locator("#alerts li")).to_have_text(
        ["1 sale is unresolved", "2 payouts are overdue"]
    )
    chromium.assert_fits_a_phone(selling)

    go(selling, "Unresolved")
    assert USDC["asset"] not in selling.inner_text("main")
    chromium.assert_fits_a_phone(selling)
    confirm(selling, "Cancel and return 1.5 USDC to the balance", "once the chain shows")
    for text in ("Record that 1.25 USDC was sent", "Record that 0.25 USDC was returned"):
        card = selling.locator("article", has_text=text)
        card.get_by_text(f"{text}…").click()
        card.get_by_label("Transaction hash").fill(HASH)
        confirm(selling, text, "No money moves", within=card)
    states = [payout["state"] for payout in get(seller, "/v1/market/payouts")["items"]]
    assert states in (["cancelling", "sent"], ["cancelled", "sent"])
    eventually(lambda: get(seller, "/v1/tasks")["items"][0]["payment"] == "refunded")
    go(buying, "Overview")
    expect(buying.locator(".totals .spent dd")).to_have_text("0.25 USDC")
