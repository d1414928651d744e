"""The blocking client. It runs the coroutines of `AsyncClient` without an event loop."""

from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Sequence
from datetime import date
from typing import Any, Self, TypeVar, overload

from tallynode.client.asynchronous import (
    DEFAULT_JOBS,
    RECONNECT_SECS,
    Amount,
    AsyncClient,
    AsyncTask,
    Input,
    WorkT,
)
from tallynode.client.pool import Pool
from tallynode.client.records import Event, Order
from tallynode.client.transfers import File, OnProgress, RangeT
from tallynode.wire.admin.endpoint import Endpoint, NoFields, ReplyT, RequestT
from tallynode.wire.admin.fetch import Method
from tallynode.wire.admin.money import SpendReport
from tallynode.wire.admin.offers import OfferView, ProviderView
from tallynode.wire.admin.orders import Attachment

T = TypeVar("T")


def _run(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as returned:
        value: T = returned.value
        return value
    raise RuntimeError("a coroutine of the blocking client was suspended")


def _iterate(generator: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield _run(generator.asend(None))
    except StopAsyncIteration:
        return
    finally:
        _run(generator.aclose())


class _NeverSuspended(AsyncClient):
    _pool_type = Pool


class Client:
    """A client of the node whose directory, or config file, is `node`. Threads may share it.

    The default node is $TALLYNODE_CONFIG, or else the current directory. No call has a timeout of
    its own. If the daemon restarts, a purchase waits up to `reconnect_secs` for the daemon, and is
    resumed by its task id, so nothing is paid twice. Ctrl-C ends only the wait.
    """

    def __init__(
        self,
        node: File | None = None,
        *,
        reconnect_secs: float = RECONNECT_SECS,
        start_command: str = "tallynode run",
    ) -> None:
        self._client = _NeverSuspended(
            node, reconnect_secs=reconnect_secs, start_command=start_command
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. The daemon continues the purchases that have begun."""
        _run(self._client.aclose())

    def buy(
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
        buy = self._client.buy
        return _run(buy(peer, service, input, files=files, task_id=task_id, max_price=max_price))

    def start(
        self,
        peer: str | int,
        service: str,
        input: Input = "",
        *,
        files: Iterable[File] = (),
        task_id: str | None = None,
        max_price: Amount | None = None,
    ) -> "Task":
        """Begin a purchase as `buy` does, but return once the task is accepted or is in a queue."""
        starting = self._client.start(
            peer, service, input, files=files, task_id=task_id, max_price=max_price
        )
        return Task(_run(starting))

    def task(self, peer: str | int, task_id: str) -> "Task":
        """Return a task that was begun earlier, possibly by another program."""
        return Task(self._client.task(peer, task_id))

    def cancel(self, peer: str | int, task_id: str) -> Order:
        """Stop a task, or withdraw an unpaid order. A task that has ended stays as it is."""
        return _run(self._client.cancel(peer, task_id))

    def map(
        self,
        peer: str | int,
        service: str,
        inputs: Iterable[Input],
        *,
        jobs: int = DEFAULT_JOBS,
        max_price: Amount | None = None,
        batch_id: str | None = None,
    ) -> Generator[Order, None, None]:
        """Buy a task for each input, and yield every order, failed or not, in the inputs' order.

        With a `batch_id`, the same call resumes the purchases.
        """
        orders = self._client.map(
            peer, service, inputs, jobs=jobs, max_price=max_price, batch_id=batch_id
        )
        return _iterate(orders)

    def fetch(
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
        return _run(
            self._client.fetch(
                url,
                data,
                method=method,
                content_type=content_type,
                task_id=task_id,
                max_price=max_price,
            )
        )

    def save_result(self, peer: str | int, task_id: str, path: File) -> None:
        """Write the result of a completed task to a file, without holding all of it in memory."""
        _run(self._client.save_result(peer, task_id, path))

    def find(self, *words: str) -> list[ProviderView]:
        """List the services on the mesh whose id or description has every one of the words."""
        return _run(self._client.find(*words))

    def describe(self, peer: str | int, service: str | None = None) -> list[OfferView]:
        """List what a peer sells, or only one of its services, with prices, limits and schemas."""
        return _run(self._client.describe(peer, service))

    def spend(self, since: date | None = None, until: date | None = None) -> SpendReport:
        """Report what this node has paid, by UTC day, provider and service."""
        return _run(self._client.spend(since, until))

    @overload
    def call(self, endpoint: Endpoint[NoFields, ReplyT]) -> ReplyT: ...

    @overload
    def call(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT: ...

    def call(self, endpoint: Endpoint[Any, ReplyT], request: Any = None) -> ReplyT:
        """Send one request of `tallynode.wire.admin`, once. Raises Failure."""
        return _run(self._client.call(endpoint, request))

    def lines(
        self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT
    ) -> Generator[ReplyT, None, None]:
        """Yield the lines of a streaming reply, until the stream ends. Raises Failure."""
        return _iterate(self._client.lines(endpoint, request))

    def pieces(
        self, endpoint: Endpoint[RangeT, bytes], request: RangeT, ref: str | None = None
    ) -> Generator[bytes, None, None]:
        """Yield all the bytes of an endpoint that gives ranges, and check them against `ref`."""
        return _iterate(self._client.pieces(endpoint, request, ref))

    def upload_files(
        self, files: Sequence[tuple[File | bytes, str]], on_progress: OnProgress | None = None
    ) -> tuple[Attachment, ...]:
        """Put files in the daemon's artifact store. Each is a path or the contents, and a name."""
        return _run(self._client.upload_files(files, on_progress))

    def with_inputs(
        self,
        request: WorkT,
        prompt: str,
        files: Sequence[tuple[File | bytes, str]],
        on_progress: OnProgress | None = None,
    ) -> WorkT:
        """Return the request with this prompt and these files, after uploading the large parts."""
        return _run(self._client.with_inputs(request, prompt, files, on_progress))


class Task:
    """A purchase that has begun. The daemon continues it whether or not anybody follows it."""

    def __init__(self, task: AsyncTask) -> None:
        self._task = task
        self.peer = task.peer
        self.task_id = task.task_id

    def events(self, *, output: bool = True) -> Generator[Event, None, None]:
        """Yield the task's progress, output and questions, and last an event of the type `ended`.

        Output that has been read counts as delivered. With `output=False`, none is sent.
        """
        return _iterate(self._task.events(output=output))

    def wait(self) -> Order:
        """Wait for the task's end. Raises TaskFailed unless the task completed."""
        return _run(self._task.wait())

    def status(self) -> Order:
        """Return the order as it stands, without its result."""
        return _run(self._task.status())

    def reply(self, text: str) -> None:
        """Answer the task's question."""
        _run(self._task.reply(text))

    def cancel(self) -> Order:
        """Stop the task, or withdraw the order if it is unpaid."""
        return _run(self._task.cancel())
