"""Bad datagrams and bodies are dropped or refused, and counted, while another peer trades."""

import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from tallynode.wire.transport import packet
from tests.support.daemon import eventually, service
from tests.support.netnode import (
    NetBuyer,
    completed,
    counters,
    is_connected,
    link,
    unwrapped,
    wrapped,
)

SERVICES = [service("free"), service("paid", 25)]
BAD_DOCUMENTS = [
    b"not json",
    b"\xff\xfe\x00",
    b'{"task_id":"t","prompt":"cut',
    b"17",
    b'{"task_id":1,"prompt":2,"after":3,"quote_b64":4}',
    b'{"task_id":"\\ud800","prompt":"p","after":"\\ud800"}',
    b"[" * 1000 + b"]" * 1000,
    b'{"task_id":"t","prompt":"p","extra":' + b"[" * 900 + b"]" * 900 + b"}",
]
BAD_BODIES = [*BAD_DOCUMENTS, b"[" * 7000, b'{"a":' * 1400, b"[256]", b"[1.5]"]


def udp_socket():
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("127.0.0.1", 0))
    return sock


def where(daemon):
    return "127.0.0.1", int(daemon.address.rpartition(":")[2])


def address_of(sock):
    return f"127.0.0.1:{sock.getsockname()[1]}"


@contextmanager
def relay(daemon):
    """An address that leads to the daemon, and a list of what was sent there."""
    seen, done = [], threading.Event()

    def forward():
        caller = None
        while not done.is_set():
            with suppress(TimeoutError):
                datagram, source = sock.recvfrom(65536)
                if source != where(daemon):
                    caller = source
                    seen.append(datagram)
                    sock.sendto(datagram, where(daemon))
                elif caller is not None:
                    sock.sendto(datagram, caller)

    with udp_socket() as sock, ThreadPoolExecutor(1) as pool:
        sock.settimeout(0.1)
        forwarding = pool.submit(forward)
        try:
            yield address_of(sock), seen
        finally:
            done.set()
        forwarding.result()


@contextmanager
def bystander(rig, daemon, release):
    """Another peer, with one task running throughout, that buys more for as long as this lasts."""
    link(daemon, net := rig.net(release, "bystander"))
    net_buyer, done = NetBuyer(net, daemon), threading.Event()
    net_buyer.start("long", "sleep:600")

    def trade():
        for number in itertools.count():
            assert net_buyer.buy(f"by{number}", service="free") == completed("hi")
            if done.wait(0.02):
                return

    with ThreadPoolExecutor(1) as pool:
        trading = pool.submit(trade)
        try:
            yield
        finally:
            done.set()
        trading.result()
    assert net_buyer.state("long") == {"state": "running"}
    assert net_buyer.buy("last") == completed("hi")


@contextmanager
def counted(daemon, name, at_least=1):
    before = counters(daemon).get(name, 0)
    yield
    eventually(lambda: counters(daemon).get(name, 0) >= before + at_least)


def flipped(datagram, position):
    changed = bytearray(datagram)
    changed[position] ^= 1
    return bytes(changed)


def test_bad_datagrams(rig, release):
    daemon, net = rig.daemon(SERVICES), rig.net(release)
    outsider = rig.net(release, "outsider", ["--psk", "11" * 32])
    daemon.peers = [net.as_caller(), outsider.as_caller()]
    with bystander(rig, daemon, release), relay(daemon) as (address, seen), udp_socket() as sock:
        net.dial(daemon, address)
        net("start")
        net_buyer = NetBuyer(net, daemon)
        assert net_buyer.buy("first") == completed("hi")
        opening = seen[0]
        calls = [
            sent for sent in seen if sent.startswith(packet.MAGIC) and sent[3] & packet.RELIABLE
        ]
        call = max(calls, key=len)
        cases = {
            "dropped_truncated": [call[:size] for size in (2, 40, 68, 90, len(call) - 1)],
            "dropped_oversized": [call + b"x", call.ljust(8193), call.ljust(60_000)],
            "dropped_bad_header": [b"", b"GET / HTTP/1.1\r\n\r\n", flipped(call, 2)],
            "dropped_replay": [opening, *calls],
            "dropped_bad_tag": [flipped(call, packet.HEADER_BYTES), flipped(call, -1)],
            "dropped_unknown_session": [flipped(call, 24)],
            "dropped_bad_handshake": [flipped(opening, -1)],
        }
        for name, datagrams in cases.items():
            with counted(daemon, name, len(datagrams)):
                for datagram in datagrams:
                    sock.sendto(datagram, where(daemon))
        with counted(daemon, "dropped_bad_handshake"):  # It has another mesh key.
            outsider.begin(
                "connect", addr=daemon.address, public_key=daemon.public_key, node=daemon.node_id
            )
        assert net_buyer.buy("second") == completed("hi")

    status = daemon.json("status")
    assert cases.keys() <= status["counters"].keys()
    assert {peer["name"] for peer in status["peers"] if peer["connected"]} == {"net", "bystander"}
    assert set(daemon.runs().values()) == {1}


def is_refusal(name, reply):
    match name:
        case "net.a2a.task":
            return unwrapped(reply)["reason"].startswith("a2a decode error")
        case "net.a2a.prepare":
            return unwrapped(reply)["reply"] == "rejected"
        case "net.a2a.status":
            return unwrapped(reply) is None
        case "net.a2a.cancel":
            return unwrapped(reply) is False
    return "0x8000" in reply.get("error", "")


def test_bad_bodies(rig, release):
    daemon, net = rig.pair(release, SERVICES)
    net_buyer = NetBuyer(net, daemon)
    plain = ["net.a2a.describe", "net.payments.quote.v1", "net.payments.pay.v1"]
    wrapping = [f"net.a2a.{name}" for name in ("task", "prepare", "status", "cancel")]
    cases = [
        *itertools.product(plain + wrapping, BAD_BODIES),
        *itertools.product(wrapping, map(wrapped, BAD_DOCUMENTS)),
    ]
    with bystander(rig, daemon, release):
        for name, body in cases:
            with counted(daemon, "refused_malformed"):
                reply = net_buyer.raw(name, body)
                assert is_refusal(name, reply), (name, body[:60], reply)
        assert net_buyer.buy("after") == completed("hi")
    shown = daemon.json("status")["counters"]
    assert shown["refused_malformed"] >= len(cases) and "handler_errors" not in shown


@pytest.mark.parametrize("how", ["Net dials", "we dial a started Net"])
def test_a_closed_port_ends_nothing(rig, release, how):
    daemon, net = rig.pair(release, SERVICES, how)
    net("serve", services={"free": {}})
    daemon.json("buy", "net", "free", "sleep:600", "--no-wait")
    NetBuyer(net, daemon).start("orphan", "sleep:1")
    with bystander(rig, daemon, release), socket.socket(type=socket.SOCK_DGRAM) as keeper:
        net.close()
        # A socket connected to itself holds the port, while senders are told that it is closed.
        keeper.bind(where(net))
        keeper.connect(where(net))
        eventually(lambda: not is_connected(daemon, net))  # Our calls to Net went unanswered.
    eventually(lambda: daemon.task("orphan")["state"] == "completed")
