"""One Net buyer provokes our daemon and a real Net provider alike, and must get the same answer.

Then our daemon is the buyer, and the Net provider refuses it.
"""

import json
import os
import re
import resource
import time
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import trio

from tallynode.config.model import HostPort, Peer
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.mesh.udp import open_udp
from tallynode.wire.identity import Identity
from tests.support.daemon import PREFLIGHT, PSK, eventually, service
from tests.support.netnode import (
    NetBuyer,
    NetError,
    Rig,
    completed,
    counters,
    get,
    link,
    post,
    unwrapped,
    wrapped,
)

SMALL = {"max_prompt_bytes": 10, "max_context_refs": 1, "max_tags": 1, "max_tag_bytes": 3}
CATALOG = {
    "free": {},
    "paid": {"price": 25},
    "other": {"price": 25},
    "small": SMALL,
    "single": {"max_in_flight": 1},
    "single-paid": {"price": 25, "max_in_flight": 1},
}
OBJECTION = 'not "today"'
QUOTE_HEADER = "net-payment-quote"


class OurSeller:
    def __init__(self, daemon):
        self.node = daemon

    def runs(self, task_id):
        return self.node.runs()[task_id]

    def retire(self, buyer, task_id):
        post(self.node, "/v1/tasks/forget", owner=str(buyer.node_id), task_id=task_id)

    @contextmanager
    def objecting(self):
        (path := self.node.directory / "refuse").write_text(OBJECTION)
        try:
            yield
        finally:
            path.unlink()

    @contextmanager
    def unable_to_write(self):
        """The log may still grow a little. The journal is already past the limit."""
        pid, kind = self.node.process.pid, resource.RLIMIT_FSIZE
        limits = resource.prlimit(pid, kind)
        resource.prlimit(pid, kind, (len(self.node.log()) + 4000, limits[1]))
        try:
            yield
        finally:
            resource.prlimit(pid, kind, limits)


class NetSeller:
    def __init__(self, net):
        self.node, self.runs = net, net.runs
        self._journal = net.directory / "journal.json"
        self._serve()

    def _serve(self):
        def served():  # A task that has just ended may still hold the journal.
            try:
                self.node("serve", services=CATALOG)
            except NetError:
                return False
            return True

        eventually(served)

    @contextmanager
    def editing(self, task_id):
        """The wheel has no call that prunes, so its journal is edited while nothing is served."""

        def rows():
            return json.loads(self._journal.read_bytes())["records"]

        eventually(lambda: all(row["state"]["admission"] != "launched" for row in rows()))
        self.node("stop_serving")
        journal = json.loads(self._journal.read_bytes())
        yield journal, next(row for row in journal["records"] if row["task_id"] == task_id)
        self._journal.write_text(json.dumps(journal))
        self._serve()

    def retire(self, buyer, task_id):
        with self.editing(task_id) as (journal, row):
            journal["records"].remove(row)

    @contextmanager
    def objecting(self):
        self.node("preflight", refuse=OBJECTION)
        try:
            yield
        finally:
            self.node("preflight")

    @contextmanager
    def unable_to_write(self):
        (lock := self._journal.with_suffix(".json.lock")).unlink()
        lock.mkdir()
        try:
            yield
        finally:
            lock.rmdir()


@pytest.fixture(scope="module")
def parties(release, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("scene")) as rig:
        daemon = rig.daemon([service(k, **v, preflight=PREFLIGHT) for k, v in CATALOG.items()])
        buyer, seller = rig.net(release, "buyer"), rig.net(release, "seller", ["--preflight"])
        buyer.dial_net(seller)
        link(daemon, seller)
        link(daemon, buyer)
        yield buyer, OurSeller(daemon), NetSeller(seller)


def from_both(parties, provoke, task_id):
    """Return our answer, after checking that it equals Net's except for the random quote ids."""
    buyer, *sellers = parties
    ours, nets = (
        json.loads(re.sub(r"\b[0-9a-f]{64}\b", "ID", json.dumps(answer)))
        for answer in [provoke(NetBuyer(buyer, side.node), side, task_id) for side in sellers]
    )
    assert ours == nets
    return ours


def refusal(call, *arguments, **options):
    with pytest.raises(NetError) as caught:
        call(*arguments, **options)
    return {"message": caught.value.message, "schematic": caught.value.schematic}


def unknown_quote(net_buyer, seller, task_id):
    proof = {"quote_id": "ab" * 32, "binding_sig": [0] * 64}
    return refusal(net_buyer.submit, net_buyer.prepare(task_id), proof)


def binding_malformed(net_buyer, seller, task_id):
    prepared, proof = net_buyer.pay(task_id)
    return refusal(net_buyer.submit, prepared, {**proof, "binding_sig": proof["binding_sig"][1:]})


def binding_rejected(net_buyer, seller, task_id):
    prepared, proof = net_buyer.pay(task_id)
    answer = refusal(net_buyer.submit, prepared, {**proof, "binding_sig": [7] * 64})
    assert answer["schematic"]["quote_id"] == proof["quote_id"]
    return answer


def proof_for_another_service(net_buyer, seller, task_id):
    _, proof = net_buyer.pay(f"{task_id}-other", service="other")
    return refusal(net_buyer.submit, net_buyer.prepare(task_id), proof)


def input_binding_mismatch(net_buyer, seller, task_id):
    _, proof = net_buyer.pay(f"{task_id}-other")
    answer = refusal(net_buyer.submit, net_buyer.prepare(task_id), proof)
    assert answer["schematic"]["quote_id"] == proof["quote_id"]
    return answer


def no_reservation(net_buyer, seller, task_id):
    prepared, proof = net_buyer.pay(f"{task_id}-other")
    prepared["brief"]["task_id"] = task_id
    return refusal(net_buyer.submit, prepared, proof)


def admission_revoked(net_buyer, seller, task_id):
    prepared, proof = net_buyer.pay(task_id)
    with seller.objecting():
        answer = refusal(net_buyer.submit, prepared, proof)
    assert answer["schematic"]["quote_id"] == proof["quote_id"]
    assert refusal(net_buyer.submit, prepared, proof) == answer
    assert net_buyer.state(task_id) == {"state": "interrupted", "detail": "admission_revoked"}
    assert net_buyer.net("submit_paid", prepared=prepared)["status"] == "unexecutable"
    return answer


@pytest.mark.parametrize(
    "provoke, reason",
    [
        (unknown_quote, "unknown_quote"),
        (binding_malformed, "binding_malformed"),
        (binding_rejected, "binding_rejected"),
        (proof_for_another_service, "binding_rejected"),
        (input_binding_mismatch, "input_binding_mismatch"),
        (no_reservation, "no_reservation"),
        (admission_revoked, "admission_revoked"),
    ],
)
def test_a_refused_proof(parties, task_id, provoke, reason):
    ours = parties[1]
    before = counters(ours.node).get(f"refused_{reason}", 0)
    assert from_both(parties, provoke, task_id)["schematic"]["reason"] == reason
    assert counters(ours.node)[f"refused_{reason}"] > before
    assert ours.runs(task_id) == 0


def test_a_missing_proof(parties, task_id):
    """The wheel shows the status and the text of these two, but not the header."""

    def provoke(net_buyer, seller, task_id):
        prepared, proof = net_buyer.pay(task_id)
        quote = QUOTE_HEADER, proof["quote_id"].encode()
        answers = [
            refusal(net_buyer, "submit", prompt="hi", service="paid", task_id=task_id)["message"],
            net_buyer.raw("net.a2a.task", wrapped(prepared["brief"]), [quote])["error"],
        ]
        assert seller.runs(task_id) == 0
        net_buyer.submit(prepared, proof)
        assert net_buyer.outcome(task_id) == completed("hi")
        return answers

    no_quote, no_binding = from_both(parties, provoke, task_id)
    assert "without a payment quote header" in no_quote
    assert "0x8006" in no_binding and "without the payment binding signature" in no_binding


async def test_the_headers_of_a_missing_proof(parties, task_id):
    """So here our own mesh calls both providers, and sees every byte."""
    nodes = [seller.node for seller in parties[1:]]
    peers = [
        Peer(
            node.name,
            node.node_id,
            HostPort("127.0.0.1", int(node.address.rpartition(":")[2])),
            bytes.fromhex(node.public_key),
        )
        for node in nodes
    ]
    brief = wrapped({"task_id": task_id, "prompt": "hi", "service": "paid", "revision": "r1"})
    async with open_udp(HostPort("127.0.0.1", 0), Counter()) as udp, trio.open_nursery() as nursery:
        mesh = Mesh(
            identity=Identity.from_seed(os.urandom(32)),
            psk=PSK,
            peers=peers,
            transport=udp,
            now_ns=time.time_ns,
            random=os.urandom,
            counters=Counter(),
        )
        await nursery.start(mesh.run)
        for node in nodes:
            await mesh.call(node.node_id, "net.a2a.prepare", brief)
        quote = ((QUOTE_HEADER, b"ab" * 32),)
        for reason, headers in (("missing_quote", ()), ("binding_required", quote)):
            ours, nets = [
                await mesh.call(node.node_id, "net.a2a.task", brief, headers=headers)
                for node in nodes
            ]
            assert ours == nets
            ((name, value),) = ours.headers
            assert (name, json.loads(value)["reason"]) == ("net-failure-schematic", reason)
        nursery.cancel_scope.cancel()


def test_a_journal_that_takes_no_write(parties, task_id):
    def provoke(net_buyer, seller, task_id):
        prepared, proof = net_buyer.pay(task_id)
        with seller.unable_to_write():
            answer = refusal(net_buyer.submit, prepared, proof)
            assert net_buyer.net("submit_paid", prepared=prepared)["status"] == "retry"
            assert seller.runs(task_id) == 0
        eventually(lambda: net_buyer.net("submit_paid", prepared=prepared)["status"] == "accepted")
        assert (net_buyer.outcome(task_id), seller.runs(task_id)) == (completed("hi"), 1)
        for part in (answer, answer["schematic"]):  # Net goes on to name its file.
            part["message"] = part["message"].partition(": ")[0]
        return answer

    assert from_both(parties, provoke, task_id)["schematic"]["reason"] == "journal_unavailable"


def test_a_retired_task(parties, task_id):
    def provoke(net_buyer, seller, task_id):
        prepared, proof = net_buyer.pay(task_id)
        net_buyer.submit(prepared, proof)
        net_buyer.start(free_id := f"{task_id}-free", service="free")
        for name in (task_id, free_id):
            assert net_buyer.outcome(name) == completed("hi")
        for name in (task_id, free_id):
            seller.retire(net_buyer.net, name)
            assert net_buyer.state(name) is None
        answers = [
            refusal(net_buyer.submit, prepared, proof),
            refusal(net_buyer.start, free_id, service="free"),
            unwrapped(net_buyer.raw("net.a2a.prepare", wrapped(prepared["brief"]))),
        ]
        assert (seller.runs(task_id), seller.runs(free_id)) == (1, 1)
        return answers

    paid, free, prepare = from_both(parties, provoke, task_id)
    assert paid["schematic"]["reason"] == prepare["reply"] == "retired"
    assert free["schematic"] is None and "has been retired" in free["message"]


def prepare_and_submit(net_buyer, task_id, **fields):
    brief = wrapped({"task_id": task_id, "prompt": "hi", "revision": "r1", **fields})
    return [unwrapped(net_buyer.raw(f"net.a2a.{name}", brief)) for name in ("prepare", "task")]


@pytest.mark.parametrize(
    "fields, words",
    [
        ({"service": 'no "such"'}, "no service named"),
        ({}, "no service named"),
        ({"service": "paid", "revision": "r0"}, "is retired"),
        ({"service": "small", "prompt": "é" * 5 + "x"}, "prompt_bytes"),
        ({"service": "small", "context_refs": ["a", "b"]}, "context_refs"),
        ({"service": "small", "tags": ["a", "b"]}, "for tags"),
        ({"service": "small", "tags": ["éé"]}, "tag_bytes"),
    ],
)
def test_a_brief_outside_the_offer(parties, task_id, fields, words):
    prepare, ack = from_both(
        parties, lambda buyer, _, id: prepare_and_submit(buyer, id, **fields), task_id
    )
    assert (prepare["reply"], ack["accepted"]) == ("rejected", False)
    assert words in prepare["reason"] and words in ack["reason"]


def test_a_brief_at_the_bounds_and_then_its_id_for_other_work(parties, task_id):
    def provoke(net_buyer, seller, task_id):
        brief = {"service": "small", "prompt": "é" * 5, "context_refs": ["a"], "tags": ["éx"]}
        net_buyer("submit", task_id=task_id, **brief)
        assert net_buyer.outcome(task_id) == completed(brief["prompt"])
        return prepare_and_submit(net_buyer, task_id, **brief) + prepare_and_submit(
            net_buyer, task_id, service="small"
        )

    prepare, ack, *others = from_both(parties, provoke, task_id)
    assert (prepare["reply"], ack["accepted"]) == ("existing", True)
    assert all("different brief" in answer["reason"] for answer in others)


def test_a_preflight_that_objects(parties, task_id):
    def provoke(net_buyer, seller, task_id):
        with seller.objecting():
            quoted = net_buyer("prepare", service="paid", prompt="hi", task_id=task_id)
            assert quoted["status"] == "rejected" and "today" in quoted["message"]
            return prepare_and_submit(net_buyer, task_id, service="free")

    assert [answer["reason"] for answer in from_both(parties, provoke, task_id)] == [OBJECTION] * 2
    assert parties[1].runs(task_id) == 0


def test_a_service_at_capacity(parties, task_id):
    def provoke(net_buyer, seller, task_id):
        first, first_paid = f"{task_id}-first", f"{task_id}-paid"
        net_buyer("submit", service="single", prompt="sleep:600", task_id=first)
        net_buyer.start(first_paid, "sleep:600", "single-paid")
        answers = prepare_and_submit(net_buyer, task_id, service="single")
        quoted = net_buyer("prepare", service="single-paid", prompt="hi", task_id=task_id)
        assert quoted["status"] == "busy"
        for name in (first, first_paid):
            assert net_buyer("cancel", task_id=name)
        eventually(lambda: prepare_and_submit(net_buyer, task_id, service="single")[1]["accepted"])
        assert net_buyer.outcome(task_id) == completed("hi")
        return answers

    prepare, ack = from_both(parties, provoke, task_id)
    assert prepare == {"reply": "busy"} and "at capacity" in ack["reason"]


def refusal_fields(net_buyer, prepared, proof):
    """Submit a paid task from a Net node, and return the fields of the refusal that it gets."""
    fields = refusal(net_buyer.submit, prepared, proof)["schematic"]
    return {key: value for key, value in fields.items() if key not in ("object", "code")}


def paid_order(daemon, task_id):
    key = {"peer": "seller", "task_id": task_id}
    assert post(daemon, "/v1/orders/prepare", service="paid", prompt="hi", **key)["ok"]
    assert post(daemon, "/v1/orders/purchase", **key)["ok"]
    return key


def comparable(fields):
    recovery = {key: value for key, value in fields["recovery"].items() if value is not None}
    ids = {"quote_id": fields.get("quote_id") is not None, "tool_id": None}
    return {**fields, **ids, "recovery": recovery}


def lose_the_row(journal, row):
    journal["records"].remove(row)


def retire_the_row(journal, row):
    lose_the_row(journal, row)
    entry = {key: row[key] for key in ("owner", "task_id", "commitment")}
    journal.setdefault("ledger", []).append({**entry, "launched_at": row["updated_at"]})


def replace_the_admission(journal, row):
    row["admission_id"] = "ab" * 16


def record_another_payment(journal, row):
    row["state"] = {"admission": "paid", "quote_id": "ab" * 32, "payer": [1] * 32}


@pytest.mark.parametrize(
    "reason, edit",
    [
        ("no_reservation", lose_the_row),
        ("retired", retire_the_row),
        ("input_binding_mismatch", replace_the_admission),
        ("binding_rejected", record_another_payment),
        ("admission_revoked", None),
    ],
)
def test_we_decode_a_final_refusal_and_queue_the_order(parties, task_id, reason, edit):
    daemon, seller = parties[1].node, parties[2]
    net_buyer, net_task_id = NetBuyer(parties[0], seller.node), f"{task_id}-net"
    key, net_purchase = paid_order(daemon, task_id), net_buyer.pay(net_task_id)
    for edited_task_id in (task_id, net_task_id) if edit else ():
        with seller.editing(edited_task_id) as (journal, row):
            edit(journal, row)
    with nullcontext() if edit else seller.objecting():
        order = post(daemon, "/v1/orders/submit", **key)
        expected = refusal_fields(net_buyer, *net_purchase)
    assert (order["ok"], order["phase"], seller.runs(task_id)) == (False, "unexecutable", 0)
    assert comparable(order["refusal"]) == comparable(expected)
    assert order["refusal"]["reason"] == reason
    assert order["refusal"]["tool_id"] == "net.a2a.task/paid"
    (entry,) = [row for row in get(daemon, "/v1/unresolved")["orders"] if row["task_id"] == task_id]
    assert (entry["refusal"], entry["amount"]) == (order["refusal"], "25")
    assert entry["quote_id"] in entry["billing_event"]


def test_we_keep_our_payment_while_net_cannot_write(parties, task_id):
    daemon, seller = parties[1].node, parties[2]
    net_buyer = NetBuyer(parties[0], seller.node)
    key, net_purchase = paid_order(daemon, task_id), net_buyer.pay(f"{task_id}-net")
    billed = len(seller.node("billing"))
    with seller.unable_to_write():
        order = post(daemon, "/v1/orders/submit", **key)
        expected = refusal_fields(net_buyer, *net_purchase)
    assert (order["ok"], order["phase"]) == (False, "paid")
    assert order["refusal"]["reason"] == "journal_unavailable"
    assert comparable(order["refusal"]) == comparable(expected)
    assert post(daemon, "/v1/buy", service="paid", prompt="hi", **key)["state"] == "completed"
    assert (seller.runs(task_id), len(seller.node("billing"))) == (1, billed)


def test_we_pay_nothing_when_net_turns_us_down(parties, task_id):
    daemon, seller = parties[1].node, parties[2]
    billed = len(seller.node("billing"))

    def reason(route, service, prompt="hi"):
        order = post(daemon, route, peer="seller", service=service, prompt=prompt)
        assert order["state"] == "refused"
        return order["refusal"]["reason"], order["refusal"]["retryable"], order["error"]

    with seller.objecting():
        for kind in ("free", "paid"):
            assert reason("/v1/buy", kind) == ("rejected", False, OBJECTION)
    assert reason("/v1/buy", "absent")[:2] == ("no_such_service", False)
    assert "prompt_bytes" in reason("/v1/buy", "small", "x" * 11)[2]
    for kind in ("free", "paid"):
        assert "takes no attachment or long prompt" in reason("/v1/buy", kind, "x" * 20_000)[2]

    key = {"peer": "seller", "task_id": task_id}
    post(daemon, "/v1/buy", service="single", prompt="sleep:600", wait=False, **key)
    assert reason("/v1/orders/prepare", "single")[:2] == ("busy", True)
    second = {"peer": "seller", "service": "single", "prompt": "hi", "task_id": f"{task_id}-next"}
    waiting = post(daemon, "/v1/buy", wait=False, **second)
    assert (waiting["state"], waiting["place"]) == ("waiting", 1)
    assert post(daemon, "/v1/orders/cancel", **key)["ok"]
    assert post(daemon, "/v1/buy", **second)["result"] == "hi"
    assert len(seller.node("billing")) == billed
