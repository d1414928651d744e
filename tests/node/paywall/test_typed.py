"""Typed input, prices with rates, and the events of a task, at the paywall."""

import json

from tallynode.client import Client
from tests.support.daemon import eventually
from tests.support.x402_web import (
    PRICE,
    decoded,
    http,
    payment_for,
    to_end,
    token_service,
    with_paywall,
)

MODEL = """
import os, time
from typing import Literal

def repeat(text: str, case: Literal["upper", "lower"], task, times: int = 1):
    task.charge(100 * times)
    return getattr(text, case)() * times

def greet(prompt, task):
    if prompt == "ask":
        task.ask("Who is there?")
    task.progress(0.5, "greeting")
    yield "hello, "
    while not os.path.exists("marks/seen"):
        time.sleep(0.05)
    yield "world"
"""


def function(name, payee, price=(), **keys):
    entry = token_service(name, payee, price, function=f"model.py:{name}", **keys)
    del entry["worker"]
    return entry


def test_typed_input_is_checked_first_and_the_unused_price_comes_back(
    seller, daemons, chain, payer, payee
):
    from x402.extensions.bazaar import validate_discovery_extension

    (seller.directory / "model.py").write_text(MODEL)
    seller.services = [
        function("repeat", payee, {"metered": True}, typed=True),
        token_service("echo", payee, {"per_kib": "10"}),
    ]
    url = f"{with_paywall(seller).start().url}/repeat"
    challenge = eventually(lambda: http.post(url).headers.get("payment-required"))
    bazaar = decoded(challenge)["extensions"]["bazaar"]
    assert validate_discovery_extension(bazaar).valid
    assert bazaar["schema"]["properties"]["input"]["properties"]["body"]["required"] == [
        "text",
        "case",
    ]

    good, bad = '{"text": "a", "case": "upper", "times": 3}', '{"text": 1, "case": "upper"}'
    payment = payment_for(payer, url, good)
    for headers in ({}, payment):
        refused = http.post(url, content=bad, headers=headers)
        assert (refused.status_code, refused.json()["code"]) == (400, "invalid_input")
    assert http.post(url, headers=payment).status_code == 400
    written = (seller.directory / "journal.db-wal").read_bytes()
    assert http.post(url, content=bad + " " * 5000, headers=payment).status_code == 400
    assert (seller.directory / "journal.db-wal").read_bytes() == written
    assert chain.balance(payee.address) == 0
    answer = to_end(http.post(url, content=good, headers=payment))
    assert (answer.text, decoded(answer.headers["tally-task"])["charged"]) == ("AAA", "300")

    echo, long = f"{seller.url}/echo", "x" * 5000
    cheap = payment_for(payer, echo, "x")
    assert http.post(echo, content=long, headers=cheap).status_code == 402

    buyer = daemons("buyer").use_chain(chain, payer).start()
    with Client(buyer.directory) as client:
        order = client.fetch(url, {"text": "B", "case": "lower"}, task_id="t")
        assert (order.result, order.charged) == ("b", 100)
        eventually(lambda: buyer.json("order", "show", url, "t")["refund_note"])
        order = client.fetch(echo, long)
        assert (order.result, order.charged) == (long, PRICE + 50)
    spent = 300 + 100 + PRICE + 50
    eventually(lambda: chain.balances(payer, payee) == [1_000_000 - spent, spent])
    assert buyer.json("verify")["ok"] and seller.json("verify")["ok"]


def test_the_events_of_a_task_are_streamed_while_it_runs(seller, payer, payee):
    (seller.directory / "model.py").write_text(MODEL)
    seller.services = [function("greet", payee)]
    url = f"{with_paywall(seller).start().url}/greet"
    payment = payment_for(payer, url, "hi")
    response = http.post(url, content="hi", headers=payment | {"prefer": "wait=0"})
    task, seen = response.json(), []
    with http.stream("GET", task["events_url"]) as events:
        for line in events.iter_lines():
            if line.startswith("data: "):
                seen.append(json.loads(line.removeprefix("data: ")))
                if seen[-1].get("type") == "output":
                    (seller.marks / "seen").touch()
    assert [event.get("text") for event in seen] == ["greeting", "hello, ", "world", None]
    assert seen[-1]["state"] == "completed"
    assert http.get(task["result_url"]).text == "hello, world"

    # An ordinary client would never see a question, and must not lose its money over one.
    failed = to_end(http.post(url, content="ask", headers=payment_for(payer, url, "ask")))
    assert (failed.json()["state"], failed.json()["charged"]) == ("failed", "0")
