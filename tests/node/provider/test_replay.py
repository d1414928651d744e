"""The calls captured from a Net provider, made again to ours under the same key."""

import pytest
import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.config.model import Price
from tallynode.node.executors.launcher import Answer
from tallynode.wire.a2a.bodies import unwrap
from tallynode.wire.identity import Identity
from tests.support.external import vector
from tests.support.memory import service
from tests.support.trading import TradingHost, trading

# Replies with nothing in them that depends on the time, chance, the program or the JSON parser.
SAME = """
describe_first describe_empty_body describe_after describe_past_end
submit_free submit_free_again submit_id_reused status_unknown status_other_owner status_unquoted_id
cancel_terminal submit_busy prepare_busy cancel_other_owner cancel_running
submit_no_service submit_unknown_service submit_stale_revision submit_prompt_too_long
submit_too_many_refs submit_too_many_tags submit_tag_too_long submit_unknown_field
prepare_long_reason status_reserved prepare_existing prepare_id_reused
paid_no_reservation paid_missing_quote paid_binding_required paid_header_case
"""
UNDECODABLE = ("submit_not_wrapped", "submit_missing_prompt", "submit_null_tags")
RESERVED = ("prepare_free", "prepare_paid", "prepare_escapes", "prepare_escapes_ascii_form")


def offered(name, slots, priced=False, **keys):
    configured = service(name, max_in_flight=slots, retention_secs=3600, preflight=("ask",), **keys)
    price = Price("mock:net", "musd", 2500, "mock-provider-settle-addr")
    return evolve(configured, price=price) if priced else configured


@pytest.mark.behaviour(24, 32, 34, 36, 46, 47)
@trading
async def test_our_replies_are_nets_byte_for_byte(nodes):
    captured = vector("a2a/captured-0.45.1.json")
    services = (
        offered("echo", 4),
        offered("one", 1),
        offered("other", 4, priced=True),
        offered("summarize", 16, priced=True, description="summarize a text"),
    )
    seller = nodes.cluster.host("seller", services, kind=TradingHost)
    seller.identity = Identity.from_seed(bytes.fromhex(captured["nodes"]["configured"]["seed_hex"]))
    seller.node_id = seller.identity.node_id
    seller.configure(identity=seller.identity)
    run = seller.launcher.run
    seller.launcher.run = lambda job, cancel, report: run(
        replace(job, prompt=job.prompt.replace("hang", "sleep:99")), cancel, report
    )
    await seller.start()
    clients = {name: await nodes.client(seller) for name in "ab"}

    ours, nets = {}, {}
    for call in captured["exchanges"]:
        if call["provider"] == "configured":
            name = call["name"]
            seller.launcher.answer = Answer("long_reason" not in name, "é" * 200)
            sent = call.get("request_headers_hex", {})
            headers = tuple((key, bytes.fromhex(value)) for key, value in dict(sent).items())
            body = call["request_body"].encode()
            response = await clients[call["caller"]].call(call["service"], body, headers)
            ours[name] = response.status, response.body
            nets[name] = call["status"], call["reply_body"].encode()
            await trio.sleep(0.01)

    for name in SAME.split():
        assert ours[name] == nets[name], name
    for name in UNDECODABLE:
        assert unwrap(ours[name][1], dict)["reason"].startswith("a2a decode error: "), name
    for name in RESERVED:
        mine, theirs = unwrap(ours[name][1], dict), unwrap(nets[name][1], dict)
        assert list(mine) == list(theirs)
        for field in mine.keys() - {"admission_id", "purchase_hash", "expires_at"}:
            assert mine[field] == theirs[field], (name, field)
    assert ours["describe_wrapped_by_mistake"][0] == 0x8000
    # Net cuts a reason twice on submit, and so miscounts what it dropped.
    assert unwrap(ours["submit_long_reason"][1], dict)["reason"].endswith(
        "[144 more bytes dropped]"
    )
