"""Ordinary x402 clients buy from the paywall, on the local chain."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.chain import NETWORK
from tests.support.daemon import eventually
from tests.support.external import net_python
from tests.support.manual import blocks
from tests.support.x402_web import (
    PRICE,
    decoded,
    encoded,
    http,
    official_client,
    payment_for,
    to_end,
    token_service,
    with_paywall,
)

IDENTIFIER = "order_0123456789abcdef"


def buy(url, prompt, payment):
    return to_end(http.post(url, content=prompt, headers={**payment, "prefer": "wait=30"}))


def changed(payment, change):
    document = decoded(payment["payment-signature"])
    change(document)
    return {"payment-signature": encoded(document)}


def test_the_official_client_buys_results_and_is_refunded_for_failures(
    seller, chain, facilitator, payer, payee, monkeypatch
):
    from x402.extensions.bazaar import validate_discovery_extension
    from x402.http.clients import x402_requests

    url = f"{seller.start().url}/echo"
    for method in ("GET", "POST"):
        challenge = decoded(http.request(method, url).headers["payment-required"])
        assert [price["amount"] for price in challenge["accepts"]] == [str(PRICE)]
        assert validate_discovery_extension(challenge["extensions"]["bazaar"]).valid

    with x402_requests(official_client(payer)) as session:
        session.trust_env, session.headers["prefer"] = False, "wait=30"
        short = session.get(url, params={"prompt": "é & ü"})
        assert (short.status_code, short.text) == (200, "é & ü")
        receipt = decoded(short.headers["payment-response"])
        assert receipt["success"] and receipt["payer"] == payer.address.lower()
        assert chain.rpc("eth_getTransactionReceipt", receipt["transaction"])["status"] == "0x1"
        assert session.post(url, data="long " * 100_000).text == "long " * 100_000
        failed = session.post(url, data="fail")
        assert (failed.status_code, failed.json()["error"]) == (500, "asked to fail")
        assert failed.json()["charged"] == "0"
        eventually(lambda: http.get(failed.json()["state_url"]).json()["refund"]["transaction"])

        slow = session.post(url, data="sleep:1", headers={"prefer": "wait=0"})
    assert slow.status_code == 202
    address = slow.json()["state_url"]
    assert http.get(address[:-1] + "x").status_code == 404
    assert http.get(address[:-32]).status_code == 404
    events = http.get(slow.json()["events_url"]).text
    assert json.loads(events.rpartition("event: ended\ndata: ")[2])["state"] == "completed"
    assert http.get(slow.headers["location"]).text == "sleep:1"

    monkeypatch.setenv("WALLET_KEY", payer.key.hex())
    monkeypatch.setenv("SERVICE_URL", url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    exec(blocks("guide/http.md#buy-with-any-x402-client", "python")[0], example := {})
    assert example["answer"].text == "some text"

    assert chain.balances(payer, payee) == [1_000_000 - 4 * PRICE, 4 * PRICE]
    assert list(seller.runs().values()) == [1] * 5
    task = seller.json("task", "list")[0]
    assert task["owner"] == f"wallet:{payer.address.lower()}"
    assert seller.json("task", "show", f"wallet:{payer.address}", task["task_id"])
    assert seller.json("verify")["ok"]
    listed = next(body for route, body in facilitator.calls if route == "settle")["paymentPayload"]
    assert (listed["resource"]["url"], list(listed["extensions"])) == (url, ["bazaar"])
    assert address[-32:] not in seller.log()


def test_nets_client_buys(seller, chain, payer, payee, tmp_path):
    policy = tmp_path / "policy.json"
    policy.write_text(json.dumps({"defaults": {"allowed_networks": [NETWORK]}}))
    script = Path(__file__).with_name("net_client.py")
    seller.paywall["wait_secs"] = 25
    url = f"{seller.start().url}/echo?prompt=hello"
    command = [net_python("0.45.1"), script, policy, payer.address, url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as client:
        from eth_account import Account

        typed_data = json.loads(client.stdout.readline())
        assert "domain" in typed_data, typed_data
        signed = Account.sign_typed_data(payer.key, full_message=typed_data)
        status, body = json.loads(client.communicate(f"0x{bytes(signed.signature).hex()}\n")[0])
    assert (status["status"], body) == ("paid", "hello")
    assert chain.balances(payer, payee) == [1_000_000 - PRICE, PRICE]


def test_a_payment_buys_one_run_and_opens_nothing_by_itself(seller, chain, payer, payee):
    url = f"{seller.start().url}/echo"
    payment = payment_for(payer, url, "secret")
    prompts = ["secret", "other"] * 8
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(lambda prompt: buy(url, prompt, payment), prompts))
    (winner,) = {answer.text for answer in answers if answer.status_code == 200}
    assert [a.status_code for a in answers] == [200 if p == winner else 409 for p in prompts]
    refused = buy(url, "", payment)
    assert refused.status_code == 409 and "tally-task" not in refused.headers

    first = payment_for(payer, url, "named", IDENTIFIER)
    assert buy(url, "named", first).text == "named"
    public = changed(first, lambda document: document.pop("extensions"))
    assert buy(url, "named", public).status_code == 409
    second = payment_for(payer, url, "named", IDENTIFIER)
    assert buy(url, "named", second).text == "named"
    assert buy(url, "other", second).status_code == 409
    assert chain.balances(payer, payee) == [1_000_000 - 2 * PRICE, 2 * PRICE]

    # Another wallet has identifiers of its own, and cannot claim to be the first wallet.
    stranger = chain.wallet(PRICE)
    theirs = payment_for(stranger, url, "named", IDENTIFIER)
    forged = changed(
        theirs, lambda d: d["payload"]["authorization"].update({"from": payer.address})
    )
    assert buy(url, "named", forged).status_code == 402
    assert buy(url, "theirs", theirs).text == "theirs"
    assert list(seller.runs().values()) == [1] * 3
    assert IDENTIFIER not in seller.log() + json.dumps(seller.json("task", "list"))


def test_a_refused_request_moves_no_money_and_writes_nothing(seller, chain, payer, payee):
    seller.services.append(token_service("one", payee, max_in_flight=1, max_long_prompt_bytes=2000))
    url = f"{with_paywall(seller).start().url}/one"
    good = payment_for(payer, url, "x")
    written = (seller.directory / "journal.db-wal").read_bytes()

    def authorization(**members):
        return changed(good, lambda d: d["payload"]["authorization"].update(members))

    for payment, prompt, status in [
        ({}, "x", 402),
        ({}, "x" * 2001, 413),
        (good, "x" * 2001, 413),
        (good, b"\xff", 400),
        ({"payment-signature": "!"}, "x", 400),
        (changed(good, lambda d: d["accepted"].update(amount="1")), "x", 402),
        (changed(good, lambda d: d["accepted"].update(network="mock:net")), "x", 402),
        (authorization(value="1"), "x", 402),
        (authorization(to=payer.address), "x", 402),
        (authorization(validBefore="1"), "x", 402),
        (authorization(nonce="0x" + "11" * 32), "x", 402),
    ]:
        assert buy(url, prompt, payment).status_code == status
    assert (seller.directory / "journal.db-wal").read_bytes() == written

    holder = payment_for(payer, url, "sleep:600")
    assert http.post(url, content="sleep:600", headers=holder | {"prefer": "wait=0"}).is_success
    eventually(seller.runs)
    busy = buy(url, "x", good)
    assert (busy.status_code, busy.headers["retry-after"]) == (503, "1")
    assert chain.balances(payer, payee) == [1_000_000 - PRICE, PRICE]


def test_a_lost_reply_of_the_facilitator_ends_with_the_result(
    seller, chain, facilitator, payer, payee
):
    url = f"{seller.start().url}/echo"
    for number, fault in enumerate(("drop", 502), 1):
        facilitator.fail("settled", fault)
        assert buy(url, "hello", payment_for(payer, url, "hello")).text == "hello"
        assert chain.balances(payer, payee) == [1_000_000 - number * PRICE, number * PRICE]


def test_one_payment_runs_at_only_one_of_two_sellers_with_one_payee(
    seller, daemons, chain, facilitator, payer, payee
):
    other = with_paywall(daemons("other", seller.services).use_chain(chain, payee, facilitator))
    url = f"{seller.start().url}/echo"
    payment, held = payment_for(payer, url, "hello"), facilitator.pause("settle")
    assert http.post(url, content="hello", headers=payment | {"prefer": "wait=0"}).is_success
    held.wait()
    assert buy(f"{other.start().url}/echo", "hello", payment).text == "hello"
    held.release()
    eventually(lambda: "another seller" in (seller.json("task", "list")[0]["doubt"] or ""))
    assert not seller.runs()


def test_kill_9_at_each_step_leaves_the_result_or_the_money(
    seller, chain, facilitator, payer, payee
):
    # This preflight waits once the chain shows the payment, which is just before the claim.
    seller.services[0]["preflight"] = [
        *("/bin/sh", "-c"),
        "while [ -e marks/hold ]; do touch marks/held; sleep 0.05; done",
    ]
    url, paid = f"{seller.start().url}/echo", 0

    def kill_during(prompt, reach):
        payment = payment_for(payer, url, prompt)
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(buy, url, prompt, payment)
            reach()
            seller.kill()
            with pytest.raises(Exception, match=r"disconnected|reset"):
                first.result()
        facilitator.heal()
        (seller.marks / "hold").unlink(missing_ok=True)
        seller.start()
        return payment

    def before_the_claim():
        pause.wait()
        (seller.marks / "hold").touch()
        pause.release()
        eventually((seller.marks / "held").exists)

    for step in ("verify", "settle", "settled", "claim"):
        pause = facilitator.pause("settled" if step == "claim" else step)
        payment = kill_during(step, before_the_claim if step == "claim" else pause.wait)
        paid += 1
        if step != "verify":  # The task runs although its buyer has not come back.
            eventually(lambda paid=paid: len(seller.runs()) == paid)
        assert buy(url, step, payment).text == step
        assert chain.balances(payer, payee) == [1_000_000 - paid * PRICE, paid * PRICE]

    payment = kill_during("sleep:600", lambda: eventually(lambda: len(seller.runs()) > paid))
    assert buy(url, "sleep:600", payment).json()["state"] == "interrupted"
    eventually(lambda: chain.balances(payer, payee) == [1_000_000 - paid * PRICE, paid * PRICE])
    assert list(seller.runs().values()) == [1] * 5
    assert seller.json("verify")["ok"]
