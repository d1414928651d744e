"""Real daemons and the commands `invite --once`, `member` and `mesh`."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tallynode.client.connection import AdminClient
from tallynode.config import invitation
from tallynode.config.keys import read_mesh_key, write_mesh_key
from tallynode.config.load import load
from tallynode.wire.admin.orders import BUY, BuyRequest
from tallynode.wire.admin.peers import PEERS
from tests.support.daemon import Daemon, eventually, service


@pytest.fixture
def fresh(tmp_path):
    """Make nodes that each have a mesh key of their own, as `init` makes them."""
    made = []

    def make(name):
        made.append(Daemon(tmp_path / name, [service("echo", 10)], psk=None))
        made[-1].write_config()
        return made[-1]

    yield make
    for node in made:
        node.close()


def client(node):
    return AdminClient(node.directory / "admin.sock", "run")


def join(node, inviter, word):
    joined = node.json("join", word)
    node.peers = [inviter.as_peer()]  # The test's next `start` writes the config again.
    return joined


def once(inviter, *flags):
    return inviter.json("invite", "--once", *flags)["invitation"]


def states(node, *flags):
    return {int(row["node_id"]): row["state"] for row in node.json("member", "list", *flags)}


def linked(node):
    return {int(link.node_id) for link in client(node).call(PEERS).items if link.trust}


def key(node):
    return read_mesh_key(node.directory)


def test_five_daemons_trade_while_one_is_removed_and_one_is_offline(fresh):
    owner = fresh("owner").start()
    alice, bob, away, eve = members = [fresh(name) for name in ("alice", "bob", "away", "eve")]
    for node in members:
        word = once(owner)
        assert key(owner) not in invitation.read(word).secret.encode()
        assert join(node, owner, word)["member"]
        node.start()
    spare, unused = fresh("spare"), once(owner)
    assert spare.json("join", word, exits=1)["code"] == "invitation_used"
    listed = owner.json("member", "list")
    assert [row["name"] for row in listed] == [None, "alice", "bob", "away", "eve"]
    for buyer, seller in [(eve, alice), (bob, eve), (away, bob)]:
        assert buyer.json("buy", seller.node_id, "echo", "hi")["state"] == "completed"
    owner.json("buy", eve.node_id, "echo", "sleep:60", "--task-id", "out", "--no-wait")
    eve.json("buy", "owner", "echo", "sleep:60", "--task-id", "in", "--no-wait")
    away.stop()

    rest, done, states_seen = (owner, alice, bob), threading.Event(), []

    def trade(buyer, seller):
        connection = client(buyer)
        while not done.is_set():
            request = BuyRequest(peer=str(seller.node_id), service="echo", prompt="sleep:0.05")
            states_seen.append(connection.call(BUY, request).state)

    with ThreadPoolExecutor(6) as pool:
        traders = [pool.submit(trade, *pair) for pair in itertools.permutations(rest, 2)]
        try:
            eventually(lambda: len(states_seen) >= 20)
            old_key, report = key(owner), owner.cli("member", "remove", "eve").stdout.decode()
            # The command waits 3 s for the offline member. By then the others have shut eve out.
            assert all(eve.node_id not in linked(node) for node in rest)
            assert key(alice) == key(bob) == key(owner) != old_key == key(eve) == key(away)
            so_far = len(states_seen)
            eventually(lambda: len(states_seen) >= so_far + 20)
        finally:
            done.set()
        for trader in traders:
            trader.result()
    assert set(states_seen) == {"completed"}
    assert f"by themselves:\n  {away.node_id} (away)" in report
    assert eve.node_id not in states(alice)
    (removed,) = owner.json("member", "list", "--removed")
    payments = [(each["direction"], each["task_id"]) for each in removed["open_payments"]]
    assert payments == [("bought", "out"), ("sold", "in")]
    assert eve.json("ping", "owner", "--timeout", 1, exits=1)["failed_at"]
    assert spare.json("join", unused, exits=1)["code"] == "invitation_cancelled"
    assert alice.json("mesh", "rotate", exits=1)["code"] == "not_owner"

    owner.kill()  # The offline member has only the owner in its config.
    away.start()
    eventually(lambda: key(away) == key(alice))
    assert away.json("buy", alice.node_id, "echo", "hi")["state"] == "completed"


def test_a_released_mesh_gets_an_owner_and_others_get_the_key_by_hand(daemons, released_daemons):
    owner, member, guest = daemons("owner", [service("echo")]), daemons("member"), daemons("guest")
    old = released_daemons("old")
    owner.start()
    for node in (member, guest, old):
        node.peers = [owner.as_peer()]
        node.start()
    eventually(lambda: len(owner.json("member", "list")) == 3)
    assert "mesh owner" in owner.json("mesh", "rotate", exits=1)["detail"]
    for node in (owner, member):
        node.json("mesh", "owner", owner.node_id)
    assert owner.json("member", "confirm", old.node_id, exits=1)["code"] == "unsupported_peer"
    owner.json("member", "confirm", member.node_id)
    by_hand = {int(row["node_id"]): row["reason"] for row in owner.json("mesh", "rotate")}
    assert by_hand == {guest.node_id: "unconfirmed", old.node_id: "unsupported"}
    assert linked(owner) == {member.node_id}
    assert key(member) == key(owner) != key(guest)

    joined = guest.json("join", owner.json("invite")["invitation"])
    assert (joined["reloaded"], key(guest)) == (True, key(owner))
    old.stop()
    write_mesh_key(old.directory, key(owner))
    old.start()
    for node in (guest, old):
        assert node.json("buy", "owner", "echo", "hi")["state"] == "completed"


def test_a_rotated_key_takes_precedence_over_a_credential(fresh, tmp_path, monkeypatch):
    owner, credentials = fresh("owner"), tmp_path / "credentials"
    credentials.mkdir()
    old_key = key(owner)
    (owner.directory / "mesh.psk").rename(credentials / "mesh.psk")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(credentials))
    assert owner.start().json("mesh", "rotate") == []
    rotated = owner.directory / "mesh.psk.rotated"
    assert bytes.fromhex(rotated.read_text()) == load(owner.config).psk != old_key
    assert {path.stat().st_mode & 0o777 for path in owner.directory.glob("mesh.*")} == {0o600}
    assert (credentials / "mesh.psk").read_text().strip() == old_key.hex()
    assert owner.cli("invite", "--expires", 5).returncode == 2
    (owner.directory / "mesh.roster").write_bytes(b"junk")
    assert "mesh.roster: is damaged" in owner.json("check", exits=78)["detail"]
