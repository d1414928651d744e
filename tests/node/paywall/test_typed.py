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
from typing import Literal

def repeat(text: str, case: Literal["upper", "lower"], task, times: int = 1):
    task.charge(100 * times)
    return getattr(text, case)() * times

def greet(prompt, task):
    task.progress(0.5, "asking")
    yield "hello, "
    yield task.ask("Who is there?")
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


def test_the_events_of_a_task_are_streamed_and_its_question_is_answered(seller, payer, payee):
    (seller.directory / "model.py").write_text(MODEL)
    seller.services = [function("greet", payee)]
    url = f"{with_paywall(seller).start().url}/greet"
    headers = payment_for(payer, url, "hi") | {"prefer": "wait=0"}
    task, seen = http.post(url, content="hi", headers=headers).json(), []
    with http.stream("GET", task["events_url"]) as events:
        for line in events.iter_lines():
            if line.startswith("data: "):
                seen.append(event := json.loads(line.removeprefix("data: ")))
                if event.get("type") == "question":
                    reply = f"{task['state_url']}/reply?question={event['number']}"
                    assert http.post(reply, content="Ann").is_success
    assert [event.get("text") for event in seen] == [
        *("asking", "hello, ", "Who is there?", "Ann"),
        None,
    ]
    assert seen[-1]["state"] == "completed"
    assert http.get(task["result_url"]).text == "hello, Ann"
