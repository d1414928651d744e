"""Tells an open page when to fetch itself again, with server-sent events.

An event holds only a digest of the data that the viewer's own page shows. A stream therefore
reveals nothing else, not even that something has happened elsewhere in the market.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from blake3 import blake3
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from tallynode.journal.errors import JournalUnavailable
from tallynode.node.console.context import Backend, PageData
from tallynode.node.console.signin import SignIn, SignIns
from tallynode.node.support.aio import move_on_when
from tallynode.node.support.errors import Refused
from tallynode.node.support.web import renew_deadline

MEDIA_TYPE = "text/event-stream"
MAX_STREAMS = 32
MAX_STREAMS_PER_SIGN_IN = 8
# Polling finds the changes that the market does not announce, such as sales and timeouts.
POLL_INTERVAL_SECS = 2.0
# A page whose data has a true value under this key shows work in progress, and is read more often.
IS_MOVING = "is_moving"
MOVING_INTERVAL_SECS = 0.2
MIN_PAUSE_SECS = 0.2
# After reading a page's data, a stream pauses for this multiple of the CPU time that the read took,
# so that costly pages cannot slow the daemon down.
PAUSE_FACTOR = 50
MAX_PAUSE_SECS = 10.0


def digest(data: PageData) -> str:
    return blake3(repr(data).encode()).hexdigest(8)


class LiveUpdates:
    """Serves the event streams of all open pages, and limits their number."""

    def __init__(self, backend: Backend, sign_ins: SignIns) -> None:
        self._sign_ins = sign_ins
        self._open: Counter[SignIn] = Counter()
        self._changed = trio.Event()
        self._market = backend.market

    def wake(self) -> None:
        """Have every stream read its page's data without waiting for the next poll."""
        self._changed.set()
        self._changed = trio.Event()

    async def serve(
        self,
        sign_in: SignIn,
        read: Callable[[], Awaitable[PageData]],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        if self._open.total() >= MAX_STREAMS or self._open[sign_in] >= MAX_STREAMS_PER_SIGN_IN:
            await PlainTextResponse("Too many pages are open.\n", 503)(scope, receive, send)
            return
        self._open[sign_in] += 1
        try:
            headers = [(b"content-type", MEDIA_TYPE.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_digests, sign_in, read, scope, send)
                while (await receive())["type"] != "http.disconnect":
                    pass
                nursery.cancel_scope.cancel()
        finally:
            self._open -= Counter([sign_in])

    async def _send_digests(
        self, sign_in: SignIn, read: Callable[[], Awaitable[PageData]], scope: Scope, send: Send
    ) -> None:
        last_sent = None
        # An error ends the stream. The browser then reconnects, and that request gets the error.
        with suppress(Refused, JournalUnavailable):
            while self._sign_ins.is_valid(sign_in):
                renew_deadline(scope)
                changed, began = self._changed, time.thread_time()
                market_changed = self._market.store.next_change if self._market else changed
                latest = digest(data := await read())
                pause = PAUSE_FACTOR * (time.thread_time() - began)
                if latest != last_sent:
                    last_sent, event = latest, f"data: {latest}\n\n".encode()
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                await trio.sleep(min(max(pause, MIN_PAUSE_SECS), MAX_PAUSE_SECS))
                with trio.move_on_after(
                    MOVING_INTERVAL_SECS if data.get(IS_MOVING) else POLL_INTERVAL_SECS
                ):
                    async with move_on_when(market_changed):
                        await changed.wait()
        await send({"type": "http.response.body"})
