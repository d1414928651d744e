"""Tells an open page when to fetch itself again.

All that is sent is a digest of what that viewer's page shows, so a stream cannot give away
anything else, not even that something else has happened.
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
from tallynode.node.console.context import Facts
from tallynode.node.console.signin import SignIn, SignIns
from tallynode.node.market.market import Market
from tallynode.node.support.errors import Refused
from tallynode.node.support.web import renew_deadline

MEDIA_TYPE = "text/event-stream"
MAX_STREAMS = 32
MAX_STREAMS_EACH = 8  # For one sign-in.
LOOK_EVERY_SECS = 2.0  # For what the market does not announce: prepaid tasks, and time passing.
MIN_REST_SECS = 0.2
REST_FACTOR = 50  # Times a look's processor time, so that costly pages cannot slow the daemon.
MAX_REST_SECS = 10.0


def stamp(facts: Facts) -> str:
    return blake3(repr(facts).encode()).hexdigest(8)


class Streams:
    def __init__(self, market: Market, sign_ins: SignIns) -> None:
        self._sign_ins = sign_ins
        self._open: Counter[SignIn] = Counter()
        self._news = trio.Event()
        market.listeners.append(lambda changed: self._wake())

    def _wake(self) -> None:
        self._news.set()
        self._news = trio.Event()

    async def serve(
        self,
        sign_in: SignIn,
        read: Callable[[], Awaitable[Facts]],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        if self._open.total() >= MAX_STREAMS or self._open[sign_in] >= MAX_STREAMS_EACH:
            await PlainTextResponse("Too many pages are open.\n", 503)(scope, receive, send)
            return
        self._open[sign_in] += 1
        try:
            headers = [(b"content-type", MEDIA_TYPE.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._follow, sign_in, read, scope, send)
                while (await receive())["type"] != "http.disconnect":
                    pass
                nursery.cancel_scope.cancel()
        finally:
            self._open -= Counter([sign_in])

    async def _follow(
        self, sign_in: SignIn, read: Callable[[], Awaitable[Facts]], scope: Scope, send: Send
    ) -> None:
        told = None
        with suppress(Refused, JournalUnavailable):  # The page will learn why when it comes back.
            while self._sign_ins.holds(sign_in):
                renew_deadline(scope)
                news, began = self._news, time.thread_time()
                latest = stamp(await read())
                rest = REST_FACTOR * (time.thread_time() - began)
                if latest != told:
                    told, event = latest, f"data: {latest}\n\n".encode()
                    await send({"type": "http.response.body", "body": event, "more_body": True})
                await trio.sleep(min(max(rest, MIN_REST_SECS), MAX_REST_SECS))
                with trio.move_on_after(LOOK_EVERY_SECS):
                    await news.wait()
        await send({"type": "http.response.body"})
