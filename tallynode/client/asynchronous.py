"""The client for asyncio and trio. The blocking client runs this same code."""

import json
import math
import os
import time
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import ExitStack, aclosing
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from msgspec.structs import replace

from tallynode.client import purchases, transfers
from tallynode.client.failure import Exit, Failure
from tallynode.client.pool import AsyncPool, Pool
from tallynode.client.records import Event, Order, TaskFailed
from tallynode.client.text_field import TextField
from tallynode.client.transfers import File, OnProgress, RangeT
from tallynode.client.window import PurchaseWindow
from tallynode.config import layout
from tallynode.wire import typed_input
from tallynode.wire.admin import follow, money, offers, orders
from tallynode.wire.admin.endpoint import Endpoint, NoFields, ReplyT, RequestT
from tallynode.wire.admin.fetch import FETCH_URL, FetchRequest, Method
from tallynode.wire.admin.orders import BuyReply, BuyRequest, OrderKey, OrderView

T = TypeVar("T")
WorkT = TypeVar("WorkT", bound=orders.PrepareRequest)
# A prompt, or the fields of a typed service's input. A `pathlib.Path` in a field is attached.
Input = str | Mapping[str, Any]
Amount = int | str  # Atomic units, or a token's own, such as "0.25 USDC".

DEFAULT_JOBS = 16
MAX_JOBS = 128
RECONNECT_SECS = 60.0
RETRY_PAUSE_SECS = 0.25


def _prompt_and_files(input: Input, files: Iterable[File]) -> tuple[str, list[tuple[File, str]]]:
    """Return the prompt, and the path and name of each file to attach."""
    if isinstance(files, str | os.PathLike):
        raise TypeError("files must be a list of paths")
    names: dict[str, str] = {}
    for file in files:
        typed_input.attach(os.fspath(file), names)

    def as_json(value: Any) -> object:
        if isinstance(value, os.PathLike):
            return typed_input.attach(os.fspath(value), names)
        if hasattr(value, "tolist"):  # The arrays and numbers of numpy and torch have this.
            return value.tolist()
        raise TypeError(f"a value of type {type(value).__name__} cannot be sent as JSON")

    if isinstance(input, Mapping):
        input = json.dumps(dict(input), ensure_ascii=False, allow_nan=False, default=as_json)
    elif not isinstance(input, str):
        raise TypeError(f"an input is a str or a dict, not {type(input).__name__}")
    return input, list(names.items())


def _new_request(
    peer: str | int, service: str, task_id: str | None, cap: Amount | None
) -> BuyRequest:
    task_id = purchases.new_task_id() if task_id is None else task_id
    return BuyRequest(str(peer), service, "", task_id, max_price=None if cap is None else str(cap))


def _without_order(request: BuyRequest, failure: Failure) -> Order:
    return Order(
        task_id=str(request.task_id),
        peer=request.peer,
        service=request.service,
        state="unknown" if _is_disconnection(failure) else purchases.state_after(failure),
        code=failure.code,
        error=failure.detail,
    )


def _order_of(view: OrderView, result: str | bytes | None = None) -> Order:
    return Order(
        task_id=view.task_id,
        peer=view.peer_name or view.peer,
        service=view.service or "",
        state=view.state,
        result=result,
        charged=int(view.charged),
        code=purchases.code_of(view),
        error=purchases.cause_of(view),
        view=view,
    )


def _completed(order: Order) -> Order:
    if order.result is None:
        raise TaskFailed(order)
    return order


def _is_disconnection(failure: Failure) -> bool:
    return failure.exit_status is Exit.NO_DAEMON or failure.code == "daemon_busy"


class _Outage:
    """Decides, for one operation, how long to wait for a daemon that has stopped answering."""

    def __init__(self, pool: Pool, seconds: float) -> None:
        self._pool, self._seconds = pool, seconds
        self._began = -math.inf

    async def pause(self, failure: Failure) -> None:
        """Pause before the next attempt, or raise `failure` if there is to be no other."""
        # If no daemon has ever answered, the path is more likely wrong than the daemon restarting.
        if not _is_disconnection(failure) or (answered_at := self._pool.answered_at) is None:
            raise failure
        if answered_at > self._began:
            self._began = time.monotonic()
        if time.monotonic() >= self._began + self._seconds:
            raise failure
        await self._pool.sleep(RETRY_PAUSE_SECS)


class AsyncClient:
    """A client of the node whose directory, or config file, is `node`.

    The default node is $TALLYNODE_CONFIG, or else the current directory. No call has a timeout of
    its own. If the daemon restarts, a purchase waits up to `reconnect_secs` for the daemon, and is
    resumed by its task id, so nothing is paid twice. Cancelling a call ends only the wait.

    If `allowed` is given, the client refuses to call any other endpoint. `start_command` is what an
    error suggests when no daemon is running.
    """

    _pool_type: type[Pool] = AsyncPool

    def __init__(
        self,
        node: File | None = None,
        *,
        reconnect_secs: float = RECONNECT_SECS,
        allowed: Collection[Endpoint[Any, Any]] | None = None,
        start_command: str = "tallynode run",
    ) -> None:
        path = Path(node or os.environ.get("TALLYNODE_CONFIG") or ".").expanduser().absolute()
        directory = path.parent if path.is_file() else path
        self._pool = self._pool_type(directory / layout.ADMIN_SOCKET, start_command, allowed)
        self._reconnect_secs = reconnect_secs

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the connections. The daemon continues the purchases that have begun."""
        self._pool.close()

    # Buying.

    async def buy(
        self,
        peer: str | int,
        service: str,
        input: Input = "",
        *,
        files: Iterable[File] = (),
        task_id: str | None = None,
        max_price: Amount | None = None,
    ) -> Order:
        """Buy a task and wait for its result. Raises TaskFailed unless the task completed.

        `peer` is a name, a node id or "any". Repeating a `task_id` resumes that purchase.
        """
        request = _new_request(peer, service, task_id, max_price)
        try:
            request, reply = await self._place_order(request, input, files)
            while purchases.is_under_way(reply):
                await self._pool.sleep(RETRY_PAUSE_SECS)
                reply = await self._repeatable(orders.BUY, request)
        except Failure as failure:
            raise TaskFailed(_without_order(request, failure)) from None
        return _completed(await self._with_result(reply))

    async def start(
        self,
        peer: str | int,
        service: str,
        input: Input = "",
        *,
        files: Iterable[File] = (),
        task_id: str | None = None,
        max_price: Amount | None = None,
    ) -> "AsyncTask":
        """Begin a purchase as `buy` does, but return once the task is accepted or is in a queue.

        Raises TaskFailed if the purchase is refused.
        """
        request = replace(_new_request(peer, service, task_id, max_price), wait=False)
        try:
            request, reply = await self._place_order(request, input, files)
        except Failure as failure:
            raise TaskFailed(_without_order(request, failure)) from None
        if reply.phase in ("refused", "denied") and not reply.keeps_trying:
            raise TaskFailed(_order_of(reply))
        return self.task(request.peer, reply.task_id)

    def task(self, peer: str | int, task_id: str) -> "AsyncTask":
        """Return a task that was begun earlier, possibly by another program."""
        return AsyncTask(self, str(peer), task_id)

    async def cancel(self, peer: str | int, task_id: str) -> Order:
        """Stop a task, or withdraw an unpaid order. A task that has ended stays as it is."""
        return _order_of(await self._repeatable(orders.CANCEL, OrderKey(str(peer), task_id)))

    async def map(
        self,
        peer: str | int,
        service: str,
        inputs: Iterable[Input],
        *,
        jobs: int = DEFAULT_JOBS,
        max_price: Amount | None = None,
        batch_id: str | None = None,
    ) -> AsyncGenerator[Order, None]:
        """Buy a task for each input, `jobs` at a time, and yield the orders in the inputs' order.

        An order that did not complete is yielded too, so that one failure loses no other result.
        With a `batch_id`, the task ids are BATCH_ID-0, BATCH_ID-1 and so on, and the same call
        resumes the purchases. Raises Failure if the daemon is away.
        """
        if not 1 <= jobs <= MAX_JOBS:
            raise ValueError(f"jobs must be from 1 to {MAX_JOBS}")
        if isinstance(inputs, str | Mapping):
            raise TypeError("inputs must be a list, or another iterable, of inputs")
        numbered, window, outage = enumerate(inputs), PurchaseWindow(jobs), self._outage()
        # An error in the inputs is raised only after the orders before it, which are paid for.
        stopped_by: Exception | None = None
        text_field = TextField(self, str(peer), service)

        async def add(number: int, input: Input) -> None:
            task_id = None if batch_id is None else f"{batch_id}-{number}"
            request, sent = (
                _new_request(peer, service, task_id, max_price),
                text_field.filled(input),
            )

            async def complete() -> BuyRequest:
                parts = _prompt_and_files(text_field.filled(input), ())
                return await self.with_inputs(request, *parts)

            async def correct(outcome: BuyReply | Failure) -> BuyRequest | None:
                return await complete() if await text_field.was_needed(sent, outcome) else None

            try:
                window.add(await complete(), correct)
            except Failure as failure:
                if _is_disconnection(failure):
                    raise
                window.add_refused(request, failure)

        async def fill_window() -> bool:
            nonlocal stopped_by
            try:
                while not stopped_by and window.has_room() and (item := next(numbered, None)):
                    await add(*item)
            except Exception as error:  # noqa: BLE001
                stopped_by = error
            return bool(window)

        while await fill_window():
            try:
                with self._pool.lease(jobs) as lease:
                    while await fill_window():
                        match await window.step(lease):
                            case request, Failure() as refusal:
                                yield _without_order(request, refusal)
                            case _, BuyReply() as reply:
                                yield await self._with_result(reply)
            except Failure as failure:
                await outage.pause(failure)
        if stopped_by is not None:
            raise stopped_by

    async def fetch(
        self,
        url: str,
        data: Input | None = None,
        *,
        method: Method | None = None,
        content_type: str | None = None,
        task_id: str | None = None,
        max_price: Amount | None = None,
    ) -> Order:
        """Buy from an x402 server on the web. Raises TaskFailed unless the server has answered.

        `data` is the body of a POST, and a dict is sent as JSON. The order's result is the body of
        the reply. Repeating a `task_id` resumes that purchase.
        """
        if not isinstance(data, str | None):
            data = json.dumps(dict(data), ensure_ascii=False, allow_nan=False)
        named = _new_request(url.partition("?")[0], "", task_id, max_price)
        request = FetchRequest(url, data, method, content_type, named.task_id, named.max_price)
        try:
            while purchases.is_under_way(reply := await self._repeatable(FETCH_URL, request)):
                await self._pool.sleep(RETRY_PAUSE_SECS)
        except Failure as failure:
            raise TaskFailed(_without_order(named, failure)) from None
        return _completed(await self._with_result(reply))

    async def save_result(self, peer: str | int, task_id: str, path: File) -> None:
        """Write the result of a completed task to a file, without holding all of it in memory."""
        key = OrderKey(str(peer), task_id)
        found = await self._repeatable(orders.FETCH, key)
        with open(path, "wb") as file:  # noqa: ASYNC230
            async with aclosing(self._result_pieces(key.peer, found)) as pieces:
                async for piece in pieces:
                    file.write(piece)

    # Finding services, and what was spent.

    async def find(self, *words: str) -> list[offers.ProviderView]:
        """List the services on the mesh whose id or description has every one of the words."""
        return (
            await self._repeatable(offers.FIND, offers.FindRequest(words=" ".join(words)))
        ).items

    async def describe(self, peer: str | int, service: str | None = None) -> list[offers.OfferView]:
        """List what a peer sells, or only one of its services, with prices, limits and schemas."""
        found = await self._repeatable(offers.DESCRIBE, offers.DescribeRequest(str(peer)))
        return [offer for offer in found.items if service in (None, offer.service_id)]

    async def spend(
        self, since: date | None = None, until: date | None = None
    ) -> money.SpendReport:
        """Report what this node has paid, by UTC day, provider and service."""
        return await self._repeatable(money.SPEND, money.DayRange(since, until))

    # The admin API itself.

    @overload
    async def call(self, endpoint: Endpoint[NoFields, ReplyT]) -> ReplyT: ...

    @overload
    async def call(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT: ...

    async def call(self, endpoint: Endpoint[Any, ReplyT], request: Any = None) -> ReplyT:
        """Send one request of `tallynode.wire.admin`, once. Raises Failure."""
        self._pool.require_allowed(endpoint)
        with self._pool.lease() as lease:
            return await lease.call(endpoint, NoFields() if request is None else request)

    async def lines(
        self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT
    ) -> AsyncGenerator[ReplyT, None]:
        """Yield the lines of a streaming reply, until the stream ends. Raises Failure."""
        with self._pool.lease() as lease:
            call = lease.begin(endpoint, request)
            while (lines := call.take_events()) or not call.ended:
                for line in lines:
                    yield line
                if not lines:
                    await lease.advance()
            call.body()

    def pieces(
        self, endpoint: Endpoint[RangeT, bytes], request: RangeT, ref: str | None = None
    ) -> AsyncGenerator[bytes, None]:
        """Yield all the bytes of an endpoint that gives ranges, and check them against `ref`."""
        return transfers.read_pieces(self._pool, endpoint, request, ref)

    async def upload_files(
        self, files: Sequence[tuple[File | bytes, str]], on_progress: OnProgress | None = None
    ) -> tuple[orders.Attachment, ...]:
        """Put files in the daemon's artifact store. Each is a path or the contents, and a name."""
        upload = partial(transfers.upload, self._pool, on_progress=on_progress)
        attachments = []
        with ExitStack() as stack:
            # Every file is opened first, so that a mistyped path is reported before a long upload.
            opened = [stack.enter_context(transfers.open_attachment(file)) for file, _ in files]
            for file, (_, name) in zip(opened, files, strict=True):
                ref = await self._reconnecting(partial(upload, file, name))
                attachments.append(orders.Attachment(ref, name))
        return tuple(attachments)

    async def with_inputs(
        self,
        request: WorkT,
        prompt: str,
        files: Sequence[tuple[File | bytes, str]],
        on_progress: OnProgress | None = None,
    ) -> WorkT:
        """Return the request with this prompt and these files, after uploading the large parts.

        Each of `files` is a path or the contents, with the name that the task will see.
        """
        upload = partial(transfers.upload, self._pool, on_progress=on_progress)
        attachments, prompt_ref = await self.upload_files(files, on_progress), None
        if len(data := prompt.encode()) > purchases.INLINE_PROMPT_BYTES:
            upload_prompt = partial(upload, transfers.open_attachment(data), "the prompt")
            prompt, prompt_ref = "", await self._reconnecting(upload_prompt)
        return replace(request, prompt=prompt, prompt_ref=prompt_ref, attachments=attachments)

    async def _place_order(
        self, request: BuyRequest, input: Input, files: Iterable[File]
    ) -> tuple[BuyRequest, BuyReply]:
        """Send a purchase, and return the complete request and its first reply. Raises Failure."""
        files = files if isinstance(files, str | os.PathLike) else list(files)
        text_field = TextField(self, request.peer, request.service)

        async def send() -> tuple[BuyRequest, BuyReply]:
            parts = _prompt_and_files(text_field.filled(input), files)
            complete = await self.with_inputs(request, *parts)
            return complete, await self._repeatable(orders.BUY, complete)

        try:
            complete, reply = await send()
        except Failure as failure:
            if not await text_field.was_needed(input, failure):
                raise
        else:
            if not await text_field.was_needed(input, reply):
                return complete, reply
        return await send()

    def _outage(self) -> _Outage:
        return _Outage(self._pool, self._reconnect_secs)

    async def _reconnecting(self, attempt: Callable[[], Awaitable[T]]) -> T:
        outage = self._outage()
        while True:
            try:
                return await attempt()
            except Failure as failure:
                await outage.pause(failure)

    async def _repeatable(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Make a call that is safe to repeat, and repeat it if the daemon restarts."""
        return await self._reconnecting(lambda: self.call(endpoint, request))

    def _result_pieces(
        self, peer: str, reply: BuyReply | orders.FetchedResult
    ) -> AsyncGenerator[bytes, None]:
        wanted = orders.ResultRange(peer=peer, task_id=reply.task_id)
        return self.pieces(orders.RESULT, wanted, reply.result_file and reply.result_ref)

    async def _with_result(self, reply: BuyReply) -> Order:
        if reply.state != "completed" or reply.result is not None:
            return _order_of(reply, reply.result)

        async def download() -> bytes:
            return b"".join([piece async for piece in self._result_pieces(reply.peer, reply)])

        try:
            data = await self._reconnecting(download)
        except Failure as failure:
            error = f"the result has not come: {failure.detail}"
            return replace(_order_of(reply), code="not_fetched", error=error)
        try:
            return _order_of(reply, data.decode())
        except UnicodeDecodeError:
            return _order_of(reply, data)


class AsyncTask:
    """A purchase that has begun. The daemon continues it whether or not anybody follows it."""

    def __init__(self, client: AsyncClient, peer: str, task_id: str) -> None:
        self._client = client
        self.peer = peer
        self.task_id = task_id

    async def events(self, *, output: bool = True) -> AsyncGenerator[Event, None]:
        """Yield the task's progress, output and questions, and last an event of the type `ended`.

        Output that has been read counts as delivered. With `output=False`, none is sent.
        """
        client, outage = self._client, self._client._outage()
        request = follow.FollowOrder(self.peer, self.task_id, output=output)
        last_question = None
        while True:
            try:
                async with aclosing(client.lines(follow.ORDER, request)) as lines:
                    async for line in lines:
                        match line:
                            case follow.ProgressEvent():
                                yield Event("progress", line.text, line.fraction)
                            case follow.OutputEvent():
                                request.offset = line.offset + len(line.data)
                                yield Event("output", line.text, data=line.data)
                            case follow.QuestionEvent() if line.number != last_question:
                                last_question = line.number
                                yield Event("question", line.text)
                            case follow.OrderEndedEvent() if not purchases.is_under_way(line.order):
                                yield Event("ended", order=await client._with_result(line.order))
                                return
                await client._pool.sleep(RETRY_PAUSE_SECS)
            except Failure as failure:
                await outage.pause(failure)

    async def wait(self) -> Order:
        """Wait for the task's end. Raises TaskFailed unless the task completed."""
        [order] = [event.order async for event in self.events(output=False) if event.order]
        return _completed(order)

    async def status(self) -> Order:
        """Return the order as it stands, without its result."""
        key = OrderKey(self.peer, self.task_id)
        return _order_of(await self._client._repeatable(orders.SHOW, key))

    async def reply(self, text: str) -> None:
        """Answer the task's question."""
        await self._client.call(orders.REPLY, orders.OrderReply(self.peer, self.task_id, text))

    async def cancel(self) -> Order:
        """Stop the task, or withdraw the order if it is unpaid."""
        return await self._client.cancel(self.peer, self.task_id)
