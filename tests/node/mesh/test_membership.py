"""Removal and rotation between whole nodes on the in-memory network."""

import errno

import pytest
import trio

from tallynode.config.keys import read_mesh_key, write_mesh_key
from tallynode.journal.orders import OrderPhase
from tallynode.node.mesh.membership import store
from tallynode.node.mesh.rpc.calls import CallFailed
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import documents
from tallynode.wire.members import roster
from tallynode.wire.members import state as rules
from tallynode.wire.msgpack_codec import dump, load
from tests.support.members import new_host, start_member, start_owner
from tests.support.memory import Cluster


@pytest.fixture
def cluster(nursery, tmp_path):
    return Cluster(nursery, tmp_path, 0)


async def mesh_of(cluster, *names):
    owner = await start_owner(cluster)
    members = [await start_member(owner, name) for name in names]
    await trio.sleep(3)
    return owner, *members


def full_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_a_removal_keeps_the_sessions_of_the_rest(cluster, autojump_clock):
    owner, alice, bob, eve = await mesh_of(cluster, "alice", "bob", "eve")
    spare = await new_host(cluster, "spare", [alice], eve.key).start()
    await trio.sleep(2)
    assert await spare.reaches(bob)
    assert await eve.reaches(bob)
    await alice.buy(bob, "paid", "sleep:10", wait=False)
    await alice.buy(eve, "paid", "sleep:10", wait=False)
    session = alice.node.mesh.member_sessions.sealed_session(bob.node_id)
    rotation = await owner.node.membership.rotate([eve.node_id])
    assert [each.name for each in rotation.updated] == ["alice", "bob"]
    assert [(node.node_id, why) for node, why in rotation.by_hand] == [
        (spare.node_id, "unconfirmed")
    ]
    for host in (owner, alice, bob):
        assert read_mesh_key(host.directory) == owner.key != eve.key
        assert {eve.node_id, spare.node_id}.isdisjoint(
            node.node_id for node in host.node.mesh.providers(None)
        )
        assert not await eve.reaches(host)
        assert not await spare.reaches(host)
    await alice.buy(bob, "paid", "sleep:10")
    assert alice.order(bob, "t").phase is OrderPhase.FINISHED
    assert alice.node.mesh.member_sessions.sealed_session(bob.node_id) == session
    with pytest.raises(CallFailed, match="removed"):
        await alice.node.mesh.call(eve.node_id, documents.DESCRIBE, b"")

    write_mesh_key(eve.directory, owner.key)  # Even the new key does not let this identity in.
    await eve.restart()
    assert not await eve.reaches(owner)
    await owner.node.membership.confirm([eve.node_id, spare.node_id])
    await trio.sleep(10)
    assert await eve.reaches(owner)
    assert spare.key == owner.key


async def test_a_node_that_is_no_member_is_not_sent_the_roster(cluster, autojump_clock):
    owner, alice = await mesh_of(cluster, "alice")
    spare = await new_host(cluster, "spare", [owner], owner.key).start()
    for caller, is_sent in [(spare, False), (alice, True)]:
        behind = dump(roster.Version(None, 0, b""))
        response = await caller.node.mesh.call(owner.node_id, roster.SERVICE, behind)
        assert (load(response.body, roster.RosterReply).roster is not None) is is_sent


@pytest.mark.parametrize("who_can_dial", ["the one that was offline", "the other"])
async def test_an_offline_member_catches_up_without_the_owner(
    cluster, autojump_clock, who_can_dial
):
    owner, alice, bob = await mesh_of(cluster, "alice", "bob")
    await bob.crash()
    for _ in range(3):
        assert [each.name for each in (await owner.node.membership.rotate()).pending] == ["bob"]
    newest = owner.key
    await owner.crash()
    await trio.sleep(400)  # Every announcement has expired.
    moved = alice if who_can_dial == "the other" else bob
    if moved is alice:
        await alice.crash()
    moved.address = (moved.address[0], 7451)
    await bob.start()
    if moved is alice:
        await alice.start()
    await trio.sleep(30)
    assert bob.key == newest
    await bob.buy(alice, "paid", "hi")
    assert bob.order(alice, "t").phase is OrderPhase.FINISHED


async def test_an_old_key_serves_only_to_catch_up(cluster, autojump_clock, monkeypatch):
    owner, alice = await mesh_of(cluster, "alice")
    await alice.crash()
    await owner.node.membership.rotate()
    with monkeypatch.context() as patch:
        patch.setattr(rules, "accept", lambda state, *_: state)
        await alice.start()
        assert await alice.reaches(owner)
        for caller, callee in [(alice, owner), (owner, alice)]:
            with pytest.raises(CallFailed):
                await caller.node.mesh.call(callee.node_id, documents.DESCRIBE, b"", timeout=3)
        alice.node.mesh._links.by_node[owner.node_id].current.subscribed.add(documents.DESCRIBE)
        await alice.reaches(owner)
        refused = await alice.node.mesh.call(owner.node_id, documents.DESCRIBE, b"")
        assert b"new mesh key" in refused.body
    await alice.restart()
    await alice.buy(owner, "paid", "hi")  # The purchase waits for the key, and does not fail.
    assert (alice.order(owner, "t").phase, alice.key) == (OrderPhase.FINISHED, owner.key)


async def test_a_ticket_stays_used_after_a_restart(cluster, autojump_clock):
    owner, alice = await mesh_of(cluster, "alice")
    first, second = new_host(cluster, "first"), new_host(cluster, "second")
    for inviter in (owner, alice):
        ticket = inviter.issue_ticket()
        assert (await second.redeem(alice if inviter is owner else owner, ticket)) is None
        joiner = first if inviter is owner else new_host(cluster, "guest")
        assert (await joiner.redeem(inviter, ticket)).is_member is (inviter is owner)
        await inviter.restart()
        assert (await second.redeem(inviter, ticket)).reason == "used"


async def test_only_the_owner_changes_the_roster(cluster, autojump_clock):
    owner, alice = await mesh_of(cluster, "alice")
    key = owner.key
    for host, removing, code in [
        (alice, [owner.node_id], "not_owner"),
        (owner, [owner.node_id], "own_id"),
        (owner, [alice.node_id, 7], "not_a_member"),
    ]:
        with pytest.raises(Refused) as refused:
            await host.node.membership.rotate(removing)
        assert (refused.value.code, host.key) == (code, key)


async def test_a_full_disk_stops_the_owner_but_not_a_member(cluster, autojump_clock, monkeypatch):
    owner, alice = await mesh_of(cluster, "alice")
    key, write_state = owner.key, store.write_state
    monkeypatch.setattr(store, "write_state", full_disk)
    with pytest.raises(Refused, match="No space"):
        await owner.node.membership.rotate()
    assert (await new_host(cluster, "new").redeem(owner, owner.issue_ticket())).reason == "unsaved"
    assert owner.key == key

    def only_at_owner(directory, state):
        (write_state if directory == owner.directory else full_disk)(directory, state)

    monkeypatch.setattr(store, "write_state", only_at_owner)
    await owner.node.membership.rotate()
    assert alice.key == owner.key != read_mesh_key(alice.directory)
    monkeypatch.undo()
    await trio.sleep(2)
    assert read_mesh_key(alice.directory) == owner.key


async def test_a_start_finishes_a_rotation_that_missed_the_key_file(cluster, autojump_clock):
    (owner,) = await mesh_of(cluster)
    old = owner.key
    await owner.node.membership.rotate()
    new = owner.key
    await owner.crash()
    write_mesh_key(owner.directory, old)
    await owner.start()
    assert owner.key == new
    await trio.sleep(2)
    assert read_mesh_key(owner.directory) == new
    write_mesh_key(owner.directory, old)
    owner.configure(psk=old)  # A reload does not go back to the old key either.
    await trio.sleep(1)
    assert owner.key == read_mesh_key(owner.directory) == new


async def test_a_member_that_catches_up_finds_the_nodes_that_got_the_key_by_hand(
    cluster, autojump_clock
):
    owner, alice = await mesh_of(cluster, "alice")
    await alice.crash()
    await owner.node.membership.rotate()
    guest = await new_host(cluster, "guest", [owner], owner.key).start()
    await trio.sleep(3)
    cluster.network.delay = (0.02, 0.02)
    await alice.start()
    await trio.sleep(3)
    assert alice.key == owner.key
    assert alice.node.mesh.knows(guest.node_id)


async def test_a_confirmed_node_gets_the_roster_through_a_relay_that_is_no_member(
    cluster, autojump_clock
):
    (owner,) = await mesh_of(cluster)
    relay = await new_host(cluster, "relay", [owner], owner.key).start()
    far = await new_host(cluster, "far", [relay], owner.key).start()
    opened = set()

    def behind_nat(_, source, destination):
        opened.add((source, destination))
        return destination != far.address or (destination, source) in opened

    cluster.network.tap = behind_nat
    await trio.sleep(3)
    await owner.node.membership.confirm([far.node_id])
    await trio.sleep(3)
    await owner.node.membership.rotate([relay.node_id])
    await trio.sleep(60)
    assert far.key == owner.key


async def test_members_behind_nats_catch_up_and_go_direct_after_a_rotation(cluster, autojump_clock):
    owner, alice, bob = await mesh_of(cluster, "alice", "bob")
    for host in (alice, bob):
        await host.crash()
    await owner.node.membership.rotate()
    opened = set()

    def behind_nats(_, source, destination):
        opened.add((source, destination))
        return destination == owner.address or (destination, source) in opened

    cluster.network.tap, cluster.network.delay = behind_nats, (0.02, 0.02)
    for host in (alice, bob):
        await host.start()
    await alice.buy(bob, "paid", "sleep:5", wait=False)
    await owner.node.membership.rotate()
    await alice.buy(bob, "paid", "sleep:5")
    assert alice.order(bob, "t").phase is OrderPhase.FINISHED
    assert alice.key == bob.key == owner.key
    assert [view.relayed for view in alice.node.mesh.peers()] == [False, False]
