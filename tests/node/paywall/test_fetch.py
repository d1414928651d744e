"""`fetch` buys from the x402 package's own server and from a paywall, on the local chain."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tallynode.client import Client, TaskFailed
from tests.support.daemon import eventually, service
from tests.support.manual import blocks
from tests.support.x402_web import PRICE, decoded, http_proxy, official_server, with_paywall


@pytest.fixture
def buyer(daemons, chain, payer):
    """The daemon is not started yet."""
    return daemons("buyer").use_chain(chain, payer)


@pytest.fixture
def official(facilitator, payee):
    with official_server(facilitator, payee) as opened:
        yield opened


def refusal(client, url, **options):
    with pytest.raises(TaskFailed) as failed:
        client.fetch(url, **options)
    return failed.value.order


def once(action=lambda: None):
    """Return a hook for the proxy, which performs the action and drops the connection one time."""
    done = []
    return lambda: not done and (done.append(1) or action() or True)


def test_the_guide_works_with_mock_money(daemons, tmp_path, monkeypatch, capsys):
    seller = with_paywall(daemons("seller", [service("summarize", 2500)])).start()
    buyer = daemons("buyer").start()

    def examples(language):
        found = blocks("guide/http.md#buy-from-an-x402-server", language)
        return [block.replace("http://127.0.0.1:7470", seller.url) for block in found]

    fetch, show = (shlex.split(line)[1:] for line in examples("sh"))
    assert [buyer.cli(*fetch).stdout.strip() for _ in range(2)] == [b"some text"] * 2
    assert buyer.json(*show)["charged"] == "2500"
    monkeypatch.chdir(tmp_path)
    exec(examples("python")[0], {})
    assert capsys.readouterr().out == "some text 2500\n"
    failed = buyer.json(*fetch[:2], "--data", "fail", "--task-id", "f", exits=1)
    assert (failed["state"], failed["charged"]) == ("failed", "0")
    eventually(lambda: buyer.order("f")["phase"] == "refunded")
    assert list(seller.runs().values()) == [1] * 3
    assert buyer.json("verify")["ok"] and seller.json("verify")["ok"]


def test_fetch_pays_the_official_middleware_once_for_each_task_id(
    buyer, official, chain, payer, payee
):
    url, served = official
    arguments = "fetch", f"{url}/paid/text?key=hidden", "--data", '{"a": 1}', "--task-id", "t"
    assert buyer.start().cli(*arguments).stdout.strip() == b'got {"a": 1}'
    order = buyer.json(*arguments)
    assert (order["state"], order["charged"], order["peer_name"]) == ("completed", str(PRICE), url)
    assert chain.rpc("eth_getTransactionReceipt", order["transaction"])["status"] == "0x1"
    assert served == [("text", "application/json", b'{"a": 1}')]
    assert buyer.json("order", "show", url, "t")["service"] == "/paid/text"

    with Client(buyer.directory) as client:
        assert refusal(client, f"{url}/paid/text", task_id="t").code == "task_id_conflict"
        with ThreadPoolExecutor(4) as pool:
            same = [pool.submit(client.fetch, f"{url}/paid/binary", task_id="b") for _ in range(4)]
        assert {order.result().result for order in same} == {bytes(range(256)) * 1000}
        free = client.fetch(f"{url}/free/text", "plain")
        assert (free.result, free.charged) == ("got plain", 0)
        assert client.fetch(f"{url}/paid/later?to=/free/text").result == "got "
        with http_proxy(url) as other:
            assert client.fetch(f"{url}/paid/later?to={other.url}/free/text").result == "later"
            assert other.paths == []
        assert refusal(client, f"{url}/missing").code == "http_error"
        broken = refusal(client, f"{url}/paid/broken")
        assert (broken.state, broken.code) == ("funds_ambiguous", "http_error")
    assert [name for name, *_ in served].count("broken") == 1
    assert chain.balances(payer, payee) == [1_000_000 - 4 * PRICE, 4 * PRICE]
    assert buyer.json("verify")["ok"]
    assert "hidden" not in buyer.log()


def test_fetch_keeps_to_the_limits_the_approvals_and_the_origin(
    buyer, official, chain, payer, payee
):
    url, _ = official
    buyer.spend[0] |= {"approve_above": "100", "max_per_provider_per_day": str(PRICE)}
    with Client(buyer.start().directory) as client, http_proxy(url) as other:
        assert refusal(client, f"{url}/paid/a", max_price=PRICE - 1).code == "max_price"
        for bad in ("ftp://127.0.0.1/", "http://user:word@127.0.0.1/", "nonsense"):
            assert refusal(client, bad).code == "bad_url"
        assert refusal(client, f"{url}/free/moved?to={other.url}/paid/a").code == "redirected"
        assert buyer.json("order", "list") == []

        moved = f"{url}/paid/moved?to={other.url}/paid/a"
        assert refusal(client, moved, task_id="m").code == "needs_approval"
        assert chain.balance(payee.address) == 0
        buyer.json("order", "approve", url, "m")
        assert "follows no redirect" in refusal(client, moved, task_id="m").error
        assert other.paths == []
        assert refusal(client, f"{url}/paid/a").code == "spend_limit"
    assert chain.balances(payer, payee) == [1_000_000 - PRICE, PRICE]


def test_the_chain_decides_a_lost_reply_and_nothing_is_paid_again(
    buyer, official, chain, payer, payee
):
    with Client(buyer.start().directory) as client, http_proxy(official[0]) as proxy:
        proxy.before = once()
        assert client.fetch(f"{proxy.url}/paid/a", "first").result == "got first"
        proxy.after = once()
        for _ in range(2):
            lost = refusal(client, f"{proxy.url}/paid/a", task_id="lost")
            assert (lost.state, lost.charged) == ("unexecutable", PRICE)
        assert len(set(proxy.payments)) == 2
    assert [
        order["task_id"] for order in json.loads(buyer.cli("unresolved", "--json").stdout)["orders"]
    ] == ["lost"]
    assert chain.balances(payer, payee) == [1_000_000 - 2 * PRICE, 2 * PRICE]


def test_a_payment_that_never_arrives_stops_counting_once_the_chain_says_so(buyer, official, chain):
    with Client(buyer.start().directory) as client:
        assert refusal(client, f"{official[0]}/paid/broken", task_id="t").charged == PRICE
        with chain.ahead(1000):
            eventually(lambda: client.task(official[0], "t").status().code == "not_paid")
        assert client.task(official[0], "t").status().charged == 0


def test_fetch_gets_the_result_or_the_money_from_a_paywall_across_kills(
    buyer, seller, chain, payer, payee
):
    seller.paywall["wait_secs"] = 1
    with_key = buyer.payments
    signer = [
        "/bin/sh",
        "-c",
        "touch marks/signing; while [ -e marks/signing ]; do sleep 0.1; done",
    ]
    buyer.payments = {
        "settlement": "x402",
        "wallet_signer": signer,
        "wallet_address": payer.address,
    }
    with Client(buyer.start().directory) as client, http_proxy(seller.start().url) as proxy:
        url, buyer.payments = f"{proxy.url}/echo", with_key
        assert refusal(client, url, max_price=1).code == "max_price"

        def fetch_across_a_kill(prompt, has_reached=None):
            """Without `has_reached`, the proxy kills the daemon."""
            with ThreadPoolExecutor(1) as pool:
                waiting = pool.submit(client.fetch, url, prompt, task_id=prompt)
                if has_reached is not None:
                    eventually(has_reached)
                    buyer.kill()
                buyer.process.wait(60)
                (buyer.marks / "signing").unlink(missing_ok=True)
                buyer.start()
                assert waiting.result().result == prompt

        fetch_across_a_kill("signing", (buyer.marks / "signing").exists)
        for step in ("before", "after"):
            setattr(proxy, step, once(buyer.kill))
            fetch_across_a_kill(step)
        proxy.after = once()
        fetch_across_a_kill("sleep:6", lambda: proxy.paths[-1].endswith("/result"))
        assert client.fetch(f"{url}?prompt=a b é#c").result == "a b é"
        assert len(set(proxy.payments)) == 5
        assert decoded(proxy.payments[0])["extensions"]["payment-identifier"]["info"]["id"]

        failed = refusal(client, url, data="fail", task_id="f")
        assert (failed.state, failed.error, failed.charged) == ("failed", "asked to fail", 0)
        eventually(lambda: client.task(url, "f").status().state == "refunded")
    assert chain.balances(payer, payee) == [1_000_000 - 5 * PRICE, 5 * PRICE]
    assert list(seller.runs().values()) == [1] * 6
    assert buyer.json("verify")["ok"]
