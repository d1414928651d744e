"""Artifacts between whole nodes, on the mock clock."""

import json

import pytest
import trio
from msgspec.structs import replace

from tallynode.config.model import ArtifactSettings, Audience
from tallynode.journal.orders import OrderPhase
from tallynode.node.artifacts import store, transfer
from tallynode.node.recovery.audit import audit
from tallynode.node.requester.refusals import StepError
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import documents
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.artifacts import (
    SERVICE,
    FinishUpload,
    Get,
    Item,
    Piece,
    Put,
    ResultReceived,
    Stage,
    Staged,
    UploadProgress,
    with_prompt_as_artifact,
)
from tallynode.wire.msgpack_codec import dump
from tests.node.mesh.test_restarts import NET, like_net
from tests.support.artifacts import MIB, attached, buy, fetch, files_of, noise, pair, ref_of, stored
from tests.support.trading import (
    NO,
    PRICE,
    RETENTION,
    PlainProvider,
    brief,
    free,
    paid,
    trading,
    until,
)

SIZE = 300_000
DOC = noise(SIZE)
DIGEST = ref_of(DOC).removeprefix("blob:")


def nothing_happened(seller, buyer):
    return (seller.settler.charges, seller.tasks(), buyer.spent()) == ([], [], 0)


async def code_of(call):
    with pytest.raises(Refused) as refused:
        await call
    return refused.value.code


def ask(buyer, seller, call, kind=UploadProgress):
    return buyer.node.requester.blob_client.call(seller.node_id, call, kind)


def stage(size=SIZE, **fields):
    work = brief(context_refs=(f"blob:{DIGEST}",), **fields)
    return Stage(work, (Item(0, DIGEST, size, "a"),))


@pytest.mark.parametrize("service", ["paid", "free"])
@trading
async def test_attachments_reach_the_task_and_its_result_comes_back(nodes, service):
    seller, buyer = await pair(nodes, paid(), free())
    files = {"a.bin": DOC, "empty": b"", "again.bin": DOC, "../x\n": b"text"}
    order = await buy(buyer, seller, files, service=service)
    whole = b"".join(files.values())
    assert order.brief.context_refs == tuple(map(ref_of, files.values()))
    assert seller.launcher.seen == [[*list(files.items())[:3], (".._x_", b"text")]]
    assert order.state.result_ref == ref_of(whole)
    assert await fetch(buyer, order) == whole
    assert seller.node.world.counters["artifact_bytes_received"] == len(DOC) + 4
    assert list(seller.directory.glob("artifacts/*/*/*")) == []


@trading
async def test_the_same_id_with_other_attachments_is_other_work(nodes):
    seller, buyer = await pair(nodes)
    first = await buy(buyer, seller, {"a": b"1", "b": b"2"})
    assert await buy(buyer, seller, {"a": b"1", "b": b"2"}) == first
    for other in ({"a": b"1"}, {"b": b"2", "a": b"1"}, {"a": b"1", "b": b"3"}, {}):
        assert await code_of(buy(buyer, seller, other)) == "task_id_conflict"
    assert len(seller.settler.charges) == 1


@pytest.mark.parametrize(
    ("keys", "limits", "reason", "words"),
    [
        ({"max_attachment_bytes": 1000}, {}, "too_large", "at most 1000"),
        ({"max_context_refs": 0}, {}, "brief_unfit", "context_refs"),
        ({"audience": Audience(allow=frozenset())}, {}, "rejected", "not open"),
        ({}, {"max_bytes_per_peer": 1000}, "over_quota", "max_bytes_per_peer"),
        ({}, {"max_bytes": 1000}, "over_quota", "artifacts.max_bytes)"),
        ({}, {"min_free_bytes": 2**62}, "disk_full", "min_free_bytes"),
    ],
)
@trading
async def test_refusals_come_before_any_byte_or_money(nodes, keys, limits, reason, words):
    seller, buyer = await pair(nodes, paid(**keys), artifacts=ArtifactSettings(**limits))
    order = await buy(buyer, seller, {"a": DOC})
    assert (order.phase, order.refusal.reason) == (OrderPhase.REFUSED, reason)
    assert words in order.refusal.message
    assert nothing_happened(seller, buyer)
    assert (stored(seller), seller.node.world.counters["artifact_bytes_received"]) == ([], 0)


@trading
async def test_a_failing_disk_refuses_before_money(nodes):
    seller, buyer = await pair(nodes)
    (seller.directory / "artifacts").write_text("in the way")
    assert (await buy(buyer, seller, {"a": DOC})).refusal.reason == "disk_failed"
    assert nothing_happened(seller, buyer)


@trading
async def test_room_for_a_large_result_is_kept_before_money_moves(nodes):
    limits = ArtifactSettings(max_bytes_per_peer=5 * MIB)
    seller, buyer = await pair(nodes, paid(max_output_bytes=6 * MIB), artifacts=limits)
    assert "max_bytes_per_peer" in (await buyer.buy(seller, "paid", "hi")).refusal.message
    assert nothing_happened(seller, buyer)

    seller.sell(paid(max_output_bytes=3 * MIB))
    await buyer.prepare(seller, task_id="first")
    assert (await buyer.prepare(seller, task_id="second")).refusal.reason == "busy"
    await buyer.buy(seller, "paid", "hi", "first")
    assert (await buyer.buy(seller, "paid", "hi", "second")).state.result_ref == "hi"
    await trio.sleep(10)
    assert stored(seller) == []


@pytest.mark.parametrize("kind", ["catalog", "plain"])
@trading
async def test_what_cannot_reach_a_net_peer_is_refused_with_the_cause(nodes, kind):
    provider, buyer = await (nodes.scripted(PlainProvider) if kind == "plain" else nodes.scripted())
    for order in (
        await buy(buyer, provider, {"a": b"1"}),
        await buyer.buy(provider, "paid", "x" * 5000),
    ):
        assert "takes no attachment or long prompt" in order.refusal.message
    assert set(provider.requests) <= {"describe"}


@trading
async def test_a_long_prompt_is_the_ordinary_prompt_to_preflight_and_task(nodes):
    seller, buyer = await pair(nodes, paid(preflight=("ask",), max_long_prompt_bytes=9000))
    prompt = "é" * 4500
    order = await buy(buyer, seller, {"a": b"1"}, prompt)
    assert (order.brief.prompt, len(order.brief.context_refs)) == ("", 2)
    (job,) = seller.launcher.jobs
    assert (job.prompt, job.context_refs) == (prompt, (ref_of(b"1"),))
    assert {json.loads(asked)["brief"]["prompt"] for _, asked in seller.launcher.asked} == {prompt}
    assert await fetch(buyer, order) == prompt.encode()
    assert (await buy(buyer, seller, {"a": b"1"}, prompt)).state == order.state
    assert await code_of(buy(buyer, seller, {"a": b"1"}, prompt[1:])) == "task_id_conflict"

    assert "at most 9000" in (await buyer.buy(seller, "paid", prompt + "!", "2")).refusal.message
    seller.launcher.answer = NO
    assert (await buyer.buy(seller, "paid", prompt, "3")).refusal.message == NO.text
    assert len(seller.settler.charges) == 1


@pytest.mark.parametrize("prompt", ["x" * 1025, '"' * 800], ids=["bound", "escapes"])
@trading
async def test_a_prompt_just_over_the_wire_travels(nodes, prompt):
    seller, buyer = await pair(nodes)
    assert await fetch(buyer, await buyer.buy(seller, "paid", prompt)) == prompt.encode()


@trading
async def test_a_hash_gives_another_owner_nothing(nodes):
    seller, buyer = await pair(nodes, paid(max_output_bytes=2 * MIB))
    other = await nodes.buyer(seller)
    await buy(buyer, seller, {"a": DOC})
    work = stage().brief
    with pytest.raises(Exception, match="has not been sent for this task"):
        await other.node.requester.providers.get(seller.node_id).reserve(work)
    assert await code_of(ask(other, seller, Get("t", 0, 10), Piece)) == "no_result"
    assert await code_of(ask(other, seller, ResultReceived("t"))) == "no_result"
    assert await code_of(ask(other, seller, FinishUpload(DIGEST))) == "resync"
    assert await ask(other, seller, stage(), Staged) == Staged((UploadProgress(0, False),))
    # Nor does a task that prints the reference.
    order = await other.buy(seller, "paid", ref_of(DOC), "echo")
    assert await fetch(other, order) == ref_of(DOC).encode()


@trading
async def test_nothing_is_reserved_until_its_inputs_are_verified(nodes):
    seller, buyer = await pair(nodes)

    async def refusal_of(work):
        try:
            await buyer.node.requester.providers.get(seller.node_id).reserve(work)
        except StepError as setback:
            return str(setback)

    work = stage().brief
    await ask(buyer, seller, stage(), Staged)
    assert await ask(buyer, seller, Put(DIGEST, 1000, DOC[1000:])) == UploadProgress(0, False)
    assert await ask(buyer, seller, FinishUpload(DIGEST)) == UploadProgress(0, False)
    assert await code_of(ask(buyer, seller, Put(DIGEST, len(DOC), b"x"))) == "wrong_size"
    assert await ask(buyer, seller, Put(DIGEST, 0, bytes(1000))) == UploadProgress(len(DOC), False)
    assert "has not been sent" in await refusal_of(work)
    assert await code_of(ask(buyer, seller, FinishUpload(DIGEST))) == "corrupt"
    assert "has not been sent" in await refusal_of(work)

    assert await ask(buyer, seller, stage(), Staged) == Staged((UploadProgress(0, False),))
    await ask(buyer, seller, Put(DIGEST, 0, DOC))
    assert (await ask(buyer, seller, FinishUpload(DIGEST))).whole
    await ask(buyer, seller, Put(DIGEST, 0, bytes(1000)))  # A late piece changes nothing.
    assert await refusal_of(work) is None
    assert [path.read_bytes() for path in files_of(seller)] == [DOC]

    as_prompt = brief(prompt="", task_id="p", context_refs=(f"blob:{DIGEST}#prompt",))
    await ask(buyer, seller, Stage(as_prompt, stage().items), Staged)
    assert await refusal_of(as_prompt) == "the prompt is not UTF-8"


@trading
async def test_bad_calls_are_refused(nodes):
    seller, buyer = await pair(nodes)
    two_prompts = brief(context_refs=with_prompt_as_artifact(brief()).context_refs)
    for call, code in (
        ({"op": "put", "digest": "../../identity.key", "offset": 0, "data": b""}, "rejected"),
        ({"op": "get", "task_id": "t", "offset": -1, "length": 1}, "rejected"),
        ({"op": "get", "task_id": "t", "offset": 0, "length": 2**30}, "rejected"),
        ([], "rejected"),
        (stage(size=2**30 + 1), "too_large"),
        (stage(revision="gone"), "rejected"),
        (Stage(brief(), stage().items), "bad_request"),
        (Stage(two_prompts, ()), "brief_unfit"),
    ):
        assert await code_of(ask(buyer, seller, call)) == code
    assert stored(seller) == []


@pytest.mark.parametrize("harm", ["flip", "remove"])
@trading
async def test_a_paid_task_whose_input_was_damaged_is_refunded_and_never_runs(nodes, harm):
    seller, buyer = await pair(nodes)
    work = await attached(buyer, {"a": DOC})
    await buyer.node.requester.steps.prepare(seller.node_id, work)
    await buyer.step("purchase", seller)
    (path,) = files_of(seller)
    if harm == "flip":
        path.write_bytes(bytes([DOC[0] ^ 1]) + DOC[1:])
    else:
        path.unlink()
        await seller.restart()
        assert "is gone" in seller.node.journal.read(audit).problems[0]
    await buyer.node.requester.buy(seller.node_id, work, wait=True)
    await until(lambda: buyer.order(seller).phase is OrderPhase.REFUNDED)
    assert (seller.launcher.seen, seller.settler.refunds[0][1]) == ([], PRICE)
    assert await fetch(buyer, await buy(buyer, seller, {"a": DOC}, task_id="2")) == DOC


@trading
async def test_a_result_that_does_not_match_its_hash_is_not_given_out(nodes):
    seller, buyer = await pair(nodes, paid(max_output_bytes=2 * MIB))
    half = noise(MIB // 2 + 1)
    order = await buy(buyer, seller, {"a": half, "b": half})
    max(files_of(seller), key=lambda path: path.stat().st_size).write_bytes(bytes(2 * len(half)))
    assert await code_of(fetch(buyer, order)) == "corrupt"


@trading
async def test_a_damaged_copy_of_a_result_is_fetched_again(nodes):
    seller, buyer = await pair(nodes)
    order = await buyer.buy(seller, "paid", "big:5000")
    await fetch(buyer, order)
    files_of(buyer)[0].write_bytes(bytes(5000))
    assert await fetch(buyer, order) == b"x" * 5000


@pytest.mark.parametrize("direction", ["send", "fetch"])
@pytest.mark.parametrize("victim", ["seller", "buyer"])
@trading
async def test_a_transfer_resumes_after_a_crash(nodes, monkeypatch, victim, direction):
    monkeypatch.setattr(store, "SYNC_EVERY_BYTES", 64 << 10)
    monkeypatch.setattr(transfer, "PARALLEL_PIECES", 1)
    monkeypatch.setattr(transfer, "PIECE_BYTES", 64 << 10)
    seller, buyer = await pair(nodes, paid(max_output_bytes=2 * MIB))
    data = noise(MIB + 1)
    files = {"a": data + data[:5]} if direction == "send" else {"a": data, "b": b"tail"}
    whole, receiver = b"".join(files.values()), seller if direction == "send" else buyer
    counter = "artifact_bytes_received" if direction == "send" else "artifact_bytes_sent"
    results = []

    async def work():
        order = await buy(buyer, seller, files)
        results.append(await fetch(buyer, order))

    def synced():
        return sum(artifact.synced for artifact in stored(receiver) if artifact.size == len(whole))

    buyer.node.nursery.start_soon(work)
    with trio.fail_after(60):
        while synced() < MIB // 2:  # noqa: ASYNC110 - on the mock clock.
            await trio.sleep(0.0005)
    assert direction == "fetch" or nothing_happened(seller, buyer)
    await (seller if victim == "seller" else buyer).restart()
    seller.node.world.counters[counter] = 0
    await (until(lambda: results) if victim == "seller" else work())
    assert results == [whole]
    left = len(whole) - MIB // 2 + transfer.PIECE_BYTES  # One piece may have been on its way.
    assert 0 < seller.node.world.counters[counter] <= left < len(whole)
    assert (len(seller.settler.charges), len(seller.launcher.jobs)) == (1, 1)


@pytest.mark.parametrize(
    "path",
    [
        {"loss": 0.2, "duplication": 0.05, "delay": (0.05, 0.15), "mtu": 1280},
        {"bytes_per_sec": 4000, "queue_secs": 1},
    ],
    ids=["lossy", "too slow for whole pieces"],
)
@trading
async def test_artifacts_cross_a_bad_path(nodes, path):
    seller, buyer = await pair(nodes)
    vars(nodes.cluster.network).update(path)
    data = DOC
    order = await buy(buyer, seller, {"a": data, "b": b"!"})
    assert await fetch(buyer, order) == data + b"!"


@trading
async def test_a_transfer_to_a_provider_that_stays_away_ends(nodes):
    seller, buyer = await pair(nodes)
    work = await attached(buyer, {"a": noise(MIB)})

    async def vanish():
        while not seller.node.world.counters["artifact_bytes_received"]:  # noqa: ASYNC110
            await trio.sleep(0.0005)
        await seller.crash()

    nodes.cluster.nursery.start_soon(vanish)
    with trio.fail_after(600):
        order = await buyer.node.requester.buy(seller.node_id, work, wait=True)
    assert (order.refusal.reason, buyer.spent()) == ("unreachable", 0)
    assert "can resume" in order.refusal.message


@trading
async def test_only_what_no_task_needs_is_evicted_or_expires(nodes):
    limits = ArtifactSettings(max_bytes_per_peer=2500, retention_secs=100)
    seller, buyer = await pair(nodes, artifacts=limits)
    waiting = await attached(buyer, {"a": noise(1000, 1)}, task_id="waiting")
    await buyer.node.requester.steps.prepare(seller.node_id, waiting)
    await buyer.step("purchase", seller, task_id="waiting")
    for seed in (2, 3, 4):
        order = await buy(buyer, seller, {"a": noise(1000, seed)}, "hi", task_id=str(seed))
        assert order.state.state == "completed"
    assert (await buy(buyer, seller, {"a": noise(2000)})).refusal.reason == "over_quota"
    await trio.sleep(1)
    assert {path.read_bytes() for path in files_of(seller)} == {noise(1000, 1), noise(1000, 4)}

    await nodes.skip(2 * RETENTION)
    await trio.sleep(10)
    for host in (seller, buyer):
        assert [path.read_bytes() for path in files_of(host)] == [noise(1000, 1)]
    order = await buyer.node.requester.buy(seller.node_id, waiting, wait=True)
    assert await fetch(buyer, order) == noise(1000, 1)
    await nodes.skip(31 * RETENTION)
    await trio.sleep(10)
    assert [(stored(host), files_of(host)) for host in (seller, buyer)] == [([], [])] * 2


@trading
async def test_a_result_stays_until_it_is_fetched_or_retired(nodes):
    limits = ArtifactSettings(max_bytes_per_peer=3 * MIB, retention_secs=10)
    seller, buyer = await pair(nodes, paid(max_output_bytes=2 * MIB), artifacts=limits)
    half = noise(MIB // 2 + 1)
    no_room_for_results = ArtifactSettings(max_bytes=MIB)
    buyer.configure(artifacts=no_room_for_results)
    first = await buy(buyer, seller, {"a": half, "b": half})
    await nodes.skip(1000)
    assert "max_bytes_per_peer" in (await buyer.buy(seller, "paid", "hi", "2")).refusal.message
    buyer.configure(artifacts=ArtifactSettings())
    assert await fetch(buyer, first) == half * 2
    buyer.configure(artifacts=ArtifactSettings(max_bytes=2 * MIB))
    second = await buy(buyer, seller, {"a": half, "b": half, "c": b"!"}, task_id="3")
    await seller.node.provider.operator.forget(seller.key(buyer, "3"))
    await trio.sleep(6)
    assert all(artifact.size < MIB for artifact in stored(seller))
    assert await code_of(fetch(buyer, second)) == "no_result"


@trading
async def test_buy_any_passes_over_a_provider_that_has_no_room(nodes):
    cheap = await nodes.seller(paid(1), artifacts=ArtifactSettings(max_bytes=10))
    dear, _ = await pair(nodes)
    buyer = await nodes.buyer(cheap, dear)
    await trio.sleep(5)
    work = await attached(buyer, {"a": DOC}, "x" * 5000)
    order = await buyer.node.requester.buy_any(work, wait=True)
    assert (order.provider, await fetch(buyer, order)) == (dear.node_id, b"x" * 5000)
    assert (dear.launcher.seen, cheap.settler.charges) == ([[("a", DOC)]], [])


@trading
async def test_a_result_that_the_buyer_already_has_is_not_kept_for_it(nodes):
    limits = ArtifactSettings(max_bytes_per_peer=4 * MIB)
    seller, buyer = await pair(nodes, paid(max_output_bytes=2 * MIB), artifacts=limits)
    half = noise(MIB // 2 + 1)
    for task_id in "abcd":
        order = await buy(buyer, seller, {"a": half, "b": half}, task_id=task_id)
        assert await fetch(buyer, order) == half * 2
    assert seller.node.world.counters["artifact_bytes_sent"] == 2 * len(half)
    await seller.crash()
    assert await fetch(buyer, order) == half * 2


@pytest.mark.parametrize("kind", ["tallynode", "net"])
@trading
async def test_a_result_that_only_names_a_file_of_the_buyers_stays_text(nodes, kind):
    seller, buyer = await pair(nodes)
    order = await buyer.buy(seller, "paid", ref_of(DOC))
    await buyer.node.artifact_store.keep(DOC)
    if kind == "net":
        await like_net(nodes.cluster, buyer)
        order = replace(order, provider=NET.node_id, download=None)
    assert await fetch(buyer, order) == ref_of(DOC).encode()


@trading
async def test_the_references_of_a_net_buyer_stay_text(nodes):
    seller, _ = await pair(nodes, paid(), free(preflight=("ask",)))
    net, refs = await like_net(nodes.cluster, seller), (ref_of(DOC), f"{ref_of(DOC)}#prompt")
    await net.call(seller.node_id, documents.SUBMIT, wrap(brief("free", context_refs=refs)))
    await until(lambda: seller.launcher.jobs)
    (job,) = seller.launcher.jobs
    assert (job.context_refs, job.attachments) == (refs, ())
    # A Net buyer therefore cannot send a file that its task would then run without.
    staging = dump(stage(task_id="2"))
    assert b"sealed link" in (await net.call(seller.node_id, SERVICE, staging)).body


@pytest.mark.parametrize("service", ["paid", "free"])
@trading
async def test_a_lapsed_reservation_is_evicted_and_must_claim_its_quota_again(nodes, service):
    limits = ArtifactSettings(max_bytes_per_peer=2 * MIB + 1500)
    keys = {
        "max_output_bytes": 2 * MIB,
        "reservation_ttl_secs": 60,
        "reservation_retention_secs": 10**6,
    }
    seller, buyer = await pair(nodes, paid(**keys), free(**keys), artifacts=limits)
    first = await attached(buyer, {"a": noise(1000)}, service=service)
    await buyer.node.requester.steps.prepare(seller.node_id, first)
    await nodes.skip(1000)
    second = await attached(buyer, {"a": noise(1000, 1)}, task_id="2")
    assert (await buyer.node.requester.steps.prepare(seller.node_id, second)).refusal is None
    assert seller.node.journal.read(audit).problems == []

    with pytest.raises(StepError, match="has not been sent"):
        await buyer.node.requester.providers.get(seller.node_id).reserve(buyer.order(seller).brief)
    if service == "free":
        assert "has not been sent" in (await buyer.step("submit", seller)).refusal.message
    assert (seller.launcher.seen, seller.settler.charges) == ([], [])
    await buyer.step("cancel", seller, task_id="2")
    order = await buyer.node.requester.buy(seller.node_id, first, wait=True)
    assert await fetch(buyer, order) == noise(1000)
