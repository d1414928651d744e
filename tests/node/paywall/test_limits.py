"""The paywall's config, and its limits on size, rate, connections and slow clients."""

import socket
from contextlib import ExitStack, suppress

import pytest

from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tallynode.node.paywall.server import BURST_SECS, MAX_CONNECTIONS, SPARE_CONNECTIONS
from tallynode.wire.payments import mock
from tests.support.daemon import eventually, service
from tests.support.x402_web import decoded, encoded, http, with_paywall


@pytest.fixture
def seller(daemons):
    services = [service("echo", 100, max_output_bytes=32 << 20)]
    return with_paywall(daemons("seller", services))


def connect(seller, data=b"", source="127.0.0.1"):
    host, port = seller.paywall["listen"].split(":")
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.settimeout(90)
    sock.bind((source, 0))
    sock.connect((host, int(port)))
    sock.sendall(data)
    return sock


def read_to_end(sock):
    data = bytearray()
    with suppress(ConnectionResetError):
        while piece := sock.recv(1 << 16):
            data += piece
    return bytes(data)


def start_task(seller, prompt):
    """Buy with mock money, and return the task's state."""
    url = f"{seller.url}/echo"
    accepted = decoded(http.post(url).headers["payment-required"])["accepts"][0]
    assert accepted["network"] == mock.NETWORK
    payment = {"x402Version": 2, "accepted": accepted, "payload": {"nonce": prompt}}
    headers = {"payment-signature": encoded(payment), "prefer": "wait=0"}
    with http.stream("POST", url, content=prompt, headers=headers) as answer:
        return decoded(answer.headers["tally-task"])


def get(url):
    return f"GET /{url.split('/', 3)[3]} HTTP/1.1\r\nhost: a\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("keys", "entry", "cause"),
    [
        ({"services": ["absent"]}, {}, "is not the id of any"),
        ({}, {"price": "free"}, "is free"),
        ({}, {"allow": ["1"]}, "limited to certain nodes"),
        ({"public_url": "http://a.example"}, {}, "must begin with https"),
        ({"proxies": ["nonsense"]}, {}, "IP addresses or networks"),
        ({"wait": 1}, {}, "wait"),
    ],
)
def test_a_mistake_in_the_config_is_named(seller, keys, entry, cause):
    seller.paywall |= keys
    seller.services[0] |= entry
    seller.write_config()
    with pytest.raises(ConfigError, match=cause):
        load(seller.config)


def test_size_rate_and_connections_are_limited(seller):
    seller.services.append(service("unlisted", 100))
    seller.paywall |= {"max_input_bytes": 1000, "max_requests_per_client": 2}
    url = f"{seller.start().url}/echo"
    assert http.post(url, content=b"x" * 1000).status_code == 402
    assert http.post(url, content=b"x" * 1001).status_code == 413
    assert http.post(url, content=bytes(20 << 20)).status_code == 413
    assert http.post(url, content=iter([b"x" * 600] * 2)).status_code == 413
    assert http.get(url, params={"prompt": "x" * 1001}).status_code == 413
    assert http.get(f"{url}?prompt=a&prompt=b").status_code == 400
    assert http.get(f"{url}?prompt=%ff").status_code == 400
    assert http.get(f"{seller.url}/unlisted").status_code == 404
    assert http.put(url).status_code == 405
    endless = b"POST /echo HTTP/1.1\r\nhost: a\r\ncontent-length: 99999999999\r\n\r\n"
    with connect(seller, endless) as sock:
        assert read_to_end(sock).startswith(b"HTTP/1.1 413")
    for request in (b"\x16\x03nonsense\r\n\r\n", b"GET /echo HTTP/1.1\r\nx: " + b"x" * 70_000):
        with connect(seller, request) as sock:
            assert read_to_end(sock)[:12] in (b"", b"HTTP/1.1 400", b"HTTP/1.1 431")

    def status_for(forwarded):
        return http.get(url, headers={"x-forwarded-for": forwarded}).status_code

    events = get(start_task(seller, "sleep:600")["events_url"])
    with connect(seller, events) as one, connect(seller, events) as two:
        assert one.recv(12) == two.recv(12) == b"HTTP/1.1 200"
        assert (http.get(url).status_code, status_for("192.0.2.1")) == (429, 402)
    eventually(lambda: http.get(url).status_code == 402)

    with ExitStack() as stack:
        held = [stack.enter_context(connect(seller)) for _ in range(MAX_CONNECTIONS)]
        with connect(seller, get(url)) as extra:
            assert read_to_end(extra) == b""
        held[0].sendall(get(url))
        assert held[0].recv(12) == b"HTTP/1.1 402"
        assert seller.json("status")

    seller.paywall |= {"proxies": ["127.0.0.1"]}
    seller.reload()
    eventually(lambda: http.get(url).status_code == 402)
    with ExitStack() as stack:
        for _ in range(2 + SPARE_CONNECTIONS):
            stack.enter_context(connect(seller, source="127.0.0.2"))
        with connect(seller, get(url), "127.0.0.2") as extra:
            assert read_to_end(extra) == b""
        with connect(seller, get(url), "127.0.0.3") as other:
            assert other.recv(12) == b"HTTP/1.1 402"

    seller.paywall |= {"requests_per_sec": 1}
    seller.reload()
    # A client cannot choose its address, either by an entry of its own or within its IPv6 /64.
    statuses = [status_for(f"192.0.2.{number}, 2001:db8::{number}") for number in range(40)]
    assert statuses[:BURST_SECS] == [402] * BURST_SECS and 429 in statuses
    assert status_for("2001:db8:1::1") == 402
    seller.paywall |= {"proxies": []}
    seller.reload()
    assert 429 in [status_for(f"192.0.2.{number}") for number in range(40)]


def test_slow_clients_are_disconnected_and_delay_nobody(seller):
    size = 24 << 20
    result = start_task(seller.start(), f"big:{size}")["result_url"]
    assert len(http.get(result, headers={"prefer": "wait=60"}).content) == size
    with (
        connect(seller, get(result)) as not_reading,
        connect(seller) as silent,
        connect(seller, b"GET /echo HTTP/1.1\r\nhost:") as in_headers,
    ):
        not_reading.recv(1)
        assert http.get(f"{seller.url}/echo").status_code == 402
        assert read_to_end(silent) == read_to_end(in_headers) == b""
        with connect(
            seller, b"POST /echo HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n\r\nx"
        ) as sock:
            assert read_to_end(sock) == b""
        assert len(read_to_end(not_reading)) < size
