"""A peer that runs Net 0.47 or later, of which only the handshake's first message is known."""

import socket

from tallynode.wire.transport import noise, packet
from tests.support.daemon import PSK, eventually
from tests.support.netnode import counters

NEWER = "runs Net 0.47 or later"
DIRECT, ROUTED, STRANGER, WRONG_KEY = (2**40 + number for number in range(4))


def dial(daemon, node_id, *, routed, psk=PSK):
    key = bytes.fromhex(daemon.public_key)
    start = noise._Transcript.start(psk, node_id, daemon.node_id, key, b"net-handshake-v2")
    _, opening = start.write(b"s" * 32, key, node_id.to_bytes(8, "little") if routed else b"")
    datagram = packet.encode_handshake(opening, (node_id, daemon.node_id) if routed else None)
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(datagram, ("127.0.0.1", int(daemon.address.rpartition(":")[2])))


def test_the_log_ping_and_doctor_say_what_the_peer_is(rig):
    daemon = rig.daemon()
    names = {"direct": DIRECT, "routed": ROUTED, "wrong": WRONG_KEY}
    daemon.peers = [{"name": name, "node_id": str(node_id)} for name, node_id in names.items()]
    daemon.start()

    dial(daemon, STRANGER, routed=True)
    eventually(lambda: f"cannot link to {STRANGER}: the peer {NEWER}" in daemon.log())
    assert f"a node that {NEWER}" in " ".join(daemon.cli("doctor").stdout.decode().split())

    dial(daemon, WRONG_KEY, routed=True, psk=bytes(32))
    dial(daemon, ROUTED, routed=True)
    dial(daemon, DIRECT, routed=False)
    dial(daemon, DIRECT, routed=False)
    eventually(lambda: counters(daemon)["dropped_newer_handshake"] == 4)
    assert counters(daemon)["dropped_bad_handshake"] == 1
    doctor = daemon.cli("doctor")
    assert (doctor.returncode, " ".join(doctor.stdout.decode().split()).count(NEWER)) == (1, 2)
    for name in ("direct", "routed"):
        assert daemon.log().count(f"cannot link to {name}: the peer {NEWER}") == 1
        assert NEWER in " ".join(daemon.cli("ping", name).stderr.decode().split())
    assert "cannot link to wrong" not in daemon.log()
