"""Following one order: the progress and output that its provider has, and its task's questions.

A follower asks the provider for whatever comes after its position, and the provider answers as soon
as there is news. Nothing is asked for an order that nobody follows, and nothing here is journaled.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from blake3 import blake3

from tallynode.journal.orders import Key, Order, OrderPhase
from tallynode.node.artifacts.store import Content
from tallynode.node.requester import lifecycle
from tallynode.node.requester.driver import OrderDriver
from tallynode.node.requester.provider_client import ProviderClients
from tallynode.node.requester.refusals import StepError
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.aio import move_on_when
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.live import MAX_CHUNK_BYTES, EventMaker, News, Question
from tallynode.wire.admin.follow import QuestionEvent, Update

# The pause after each piece of news. A fast task's output then arrives in fewer, larger pieces.
PAUSE_SECS = 0.01
RETRY_SECS = 0.5
LAST_CALL_SECS = 2.0  # For a call that only fetches what the provider already has.
MAX_FOLLOWED_RESULT_BYTES = 16 << 20


class OrderFollower:
    """Gives the events of one order, from the start of its task.

    A provider holds only the start of a task's output, and only until shortly after the task's end.
    What is missing is taken from the result, if the result begins with what was received.
    """

    def __init__(
        self,
        key: Key,
        orders: OrderStore,
        driver: OrderDriver,
        providers: ProviderClients,
        fetch_result: Callable[[Order], Awaitable[Content]],
        *,
        output: bool,
        offset: int,
    ) -> None:
        self._key = key
        self._orders = orders
        self._driver = driver
        self._providers = providers
        self._fetch_result = fetch_result
        self._maker = EventMaker(output=output, skip=offset)
        self._is_resumed = offset > 0
        self._received = blake3()
        self._next_call_at = 0.0
        self._provider_has_more = orders.require(key).web is None  # A web server reports nothing.
        self._question: Question | None = None
        self._has_ended = False
        self._result: Content | None = None

    async def next(self) -> list[Update]:
        """Wait for more events. An empty list means that the order has stopped moving.

        Raises JournalUnavailable.
        """
        while not self._has_ended:
            order, changed = self._orders.require(self._key), self._driver.next_change(self._key)
            question = lifecycle.open_question(order)
            is_over = order.phase is OrderPhase.INTERRUPTED or order.download is not None
            if changed is None or is_over or question not in (None, self._question):
                # What the task reported before its question or its end comes first.
                if events := await self._catch_up(order):
                    return events
                if question not in (None, self._question) and question:
                    self._question = question
                    return [QuestionEvent(question.number, question.text, question.expires_at)]
                self._result, self._has_ended = await self._matching_result(order), True
                break
            async with move_on_when(changed):
                if not (order.accepted and self._provider_has_more):
                    await trio.sleep_forever()
                await trio.sleep_until(self._next_call_at)
                self._next_call_at = trio.current_time() + RETRY_SECS
                with suppress(StepError):
                    if events := self._events(await self._ask_provider(wait=True)):
                        return events
        return await self._rest_of_result()

    async def _ask_provider(self, *, wait: bool) -> News:
        client = self._providers.get(self._key[0])
        news = await client.follow(self._key[1], self._maker.position, wait=wait)
        return news or News(is_last=True)

    def _events(self, news: News) -> list[Update]:
        self._provider_has_more = not news.is_last
        self._received.update(news.output)
        is_full = len(news.output) == MAX_CHUNK_BYTES
        self._next_call_at = trio.current_time() + (0 if is_full else PAUSE_SECS)
        # A character that the provider's output ends within may be completed by the result.
        return [*self._maker.events(News(news.output, news.progress))]

    async def _catch_up(self, order: Order) -> list[Update]:
        with trio.move_on_after(LAST_CALL_SECS), suppress(StepError):
            while order.accepted and self._provider_has_more:
                news = await self._ask_provider(wait=False)
                if (events := self._events(news)) or not news.output:
                    return events
        return []

    async def _matching_result(self, order: Order) -> Content | None:
        """Return the order's result, if that continues the output which was received."""
        size = self._maker.position.offset
        is_completed = order.state is not None and order.state.state == "completed"
        if size is None or not (is_completed and (size or self._is_resumed)):
            return None
        with suppress(Refused):  # The order's last event says why the result is missing.
            result = await self._fetch_result(order)
            if size < result.size <= MAX_FOLLOWED_RESULT_BYTES:
                start = await result.read(0, size)
                return result if blake3(start).digest() == self._received.digest() else None
        return None

    async def _rest_of_result(self) -> list[Update]:
        while True:
            data = b""
            if self._result is not None:
                with suppress(Refused):
                    data = await self._result.read(
                        self._maker.position.offset or 0, MAX_CHUNK_BYTES
                    )
            if (events := self._maker.events(News(data, is_last=not data))) or not data:
                return [*events]
