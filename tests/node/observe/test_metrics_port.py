"""The limits of the metrics port."""

import trio
import trio.testing

from tallynode.config.model import HostPort
from tallynode.node.observe import http


async def fetch(address):
    async with await trio.open_tcp_stream(address.host, address.port) as stream:
        try:
            await stream.send_all(b"GET /metrics HTTP/1.1\r\nhost: a\r\n\r\n")
            return b"".join([data async for data in stream])
        except trio.BrokenResourceError:
            return b""


async def test_silent_clients_are_bounded_and_then_dropped(nursery, monkeypatch):
    monkeypatch.setattr(http, "MAX_CONNECTIONS", 1)
    address = await nursery.start(http.serve_metrics, HostPort("127.0.0.1", 0), lambda: b"page")
    async with await trio.open_tcp_stream(address.host, address.port):
        await trio.testing.wait_all_tasks_blocked(0.01)
        assert await fetch(address) == b""
    await trio.testing.wait_all_tasks_blocked(0.01)
    with monkeypatch.context() as patch:
        patch.setattr(http, "CONNECTION_SECS", 0.01)
        async with await trio.open_tcp_stream(address.host, address.port) as silent:
            assert await silent.receive_some() == b""
    assert (await fetch(address)).endswith(b"\r\n\r\npage")


async def test_a_fault_ends_only_its_connection_and_a_page_is_reused(nursery, monkeypatch, caplog):
    monkeypatch.setattr(http, "FRESH_SECS", 1000)
    pages = []
    address = await nursery.start(http.serve_metrics, HostPort("127.0.0.1", 0), pages.pop)
    assert await fetch(address) == b""
    assert "a metrics connection failed" in caplog.text
    pages.append(b"only")
    for _ in range(2):
        assert (await fetch(address)).endswith(b"only")
