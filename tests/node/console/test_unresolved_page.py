from tests.support.console import Console, MarketDaemon
from tests.support.daemon import MOCK, eventually


def test_both_queues_show_what_a_crash_left_and_a_restart_signs_out(tmp_path):
    seller, buyer = MarketDaemon(tmp_path / "seller"), MarketDaemon(tmp_path / "buyer")
    buyer.peers = [seller.as_peer()]
    try:
        before = seller.start().operator
        buyer.start().json("buy", "seller", "summarize", "sleep:60", "--task-id=<b>", "--no-wait")
        eventually(seller.runs)
        seller.kill()
        seller.console = before.host
        seller.start()
        assert before.get("/unresolved").status == 403
        for console, reason, command in (
            (Console(seller.link()), "Outcome unknown", f"task refund {buyer.node_id} '<b>'"),
            (buyer.operator, "Interrupted", f"order status {seller.node_id} '<b>'"),
        ):
            eventually(lambda console=console, word=reason: word in console.get("/unresolved").text)
            text = console.get("/unresolved").text
            assert command in text and f"2,500 {MOCK['asset']}" in text
    finally:
        seller.close()
        buyer.close()
    assert "Traceback" not in seller.log() + buyer.log()
