"""Sell a Python function as a tallynode `worker`.

    from tallynode import worker

    def shout(prompt):
        return prompt.upper()

    worker(shout)

This one file needs only the standard library of Python 3.9, so it can be copied anywhere. It reads
the node's requests as JSON lines on standard input, and writes replies to standard output.
"""

from __future__ import annotations

import binascii
import contextlib
import inspect
import itertools
import json
import math
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO

__version__ = "0.2.0"
__all__ = [
    "Cancelled",
    "CannotAsk",
    "Failed",
    "Handle",
    "NotStarted",
    "PurchaseFailed",
    "Retry",
    "Task",
    "Unknown",
    "worker",
]

MAX_THREADS = 1024
MAX_YIELDED_BYTES = 64 << 20  # The node takes no more than this in one reply.
_OUTPUT_LINE_CHARS = 8192  # A line of this much output is within any limit that the node sets.
_MAX_PROGRESS_CHARS = 512
# The modules and classes of values that are sent as their `str`, so that they stay exact.
_WRITTEN_AS_TEXT = (
    ("decimal", "Decimal"),
    ("fractions", "Fraction"),
    ("uuid", "UUID"),
    ("ipaddress", "IPv4Address", "IPv6Address", "IPv4Network", "IPv6Network"),
)

Function = Callable[..., Any]
Message = dict[str, Any]


class Failed(Exception):
    """Raise this to fail the task. The buyer reads the exception's text."""


class CannotAsk(Failed):
    """`Task.ask` raises this if the question cannot be put to the buyer."""


class PurchaseFailed(Exception):
    """`Task.buy` raises this if a purchase brings no result. The buyer does not read the text."""


class NotStarted(Exception):
    """Raise this if none of the work was done. The buyer is refunded, and reads the text."""


class Cancelled(Exception):
    """Raise this if the work was cancelled before it had a result."""


class Unknown(Exception):
    """Raise this if the work's outcome can never be learned. The operator reads the text."""


class Retry(Exception):
    """Raise this if the work may be running but cannot be reached. The node will ask again."""


class Handle(str):
    """Return a Handle if the work continues in another system. `attach` gets this text back."""


class _ResultFile(str):
    """The type of `Task.result_file`, by which a function's return value is recognized."""


class Task:
    """A task that the node has sent. `cancelled` is set when the node no longer wants a result."""

    def __init__(
        self, request: Message, secrets: Mapping[str, str], send: Callable[[Message], None]
    ) -> None:
        self.id: str = request["id"]  # This is unique, unlike the `task_id` that the buyer chose.
        self.task_id: str = request.get("task_id", "")
        self.service: str = request.get("service", "")
        self.revision: str = request.get("revision", "")
        self.prompt: str = request.get("prompt", "")
        self.context_refs: list[str] = request.get("context_refs", [])
        self.tags: list[str] = request.get("tags", [])
        # Each attachment has the keys "ref", "name", "path" and "bytes".
        self.attachments: list[Message] = request.get("attachments", [])
        # For a large result, write the file at this path, and return `task.result_file` itself.
        path = request.get("result_file")
        self.result_file: str | None = path and _ResultFile(path)
        self.handle: str | None = request.get("handle")
        self.started_at: int = request.get("started_at", 0)  # Both times are in Unix seconds.
        self.deadline: int = request.get("deadline", 0)
        self.secrets = secrets
        self.cancelled = threading.Event()
        self._charges: list[int | str] = []
        self._send = send
        self._takes_calls = True
        self._call_numbers = itertools.count(1)
        # For each call that waits for the node: its future, and the exception for its error.
        self._open_calls: dict[int, tuple[Any, type[Exception]]] = {}

    def progress(self, fraction: float | None, text: str = "") -> None:
        """Tell the buyer how far the task has come, from 0 to 1, or None if that is unknown."""
        if fraction is not None:
            if math.isnan(fraction := float(fraction)):
                raise ValueError("the fraction must be a number from 0 to 1")
            fraction = min(1.0, max(0.0, fraction))
        self._send({"id": self.id, "progress": fraction, "text": str(text)[:_MAX_PROGRESS_CHARS]})

    def output(self, part: str | bytes) -> None:
        """Show the buyer the next part of the output. A generator need only yield its parts."""
        for start in range(0, len(part), _OUTPUT_LINE_CHARS):
            piece = part[start : start + _OUTPUT_LINE_CHARS]
            member = (
                {"output": piece} if isinstance(piece, str) else {"output_base64": _base64(piece)}
            )
            self._send({"id": self.id, **member})

    def ask(self, question: str) -> Any:
        """Ask the buyer a question, and return the reply. In an async function, await this.

        Raises CannotAsk, or Cancelled if the buyer cancels the task or never replies.
        """
        return self._call({"ask": question}, CannotAsk)

    def buy(self, peer: str, service: str, input: object) -> Any:
        """Buy a task, and return its result as text or bytes. In an async function, await this.

        `input` is a prompt, or a typed service's parameters. Raises PurchaseFailed or Cancelled.
        """
        prompt = input if isinstance(input, str) else _to_json(input)
        wanted = {"peer": str(peer), "service": service, "input": prompt}
        return self._call({"buy": wanted}, PurchaseFailed)

    def _call(self, members: Message, error: type[Exception]) -> Any:
        from concurrent.futures import Future

        future: Future[object] = Future()
        future.set_running_or_notify_cancel()  # Only this class may then end the future.
        number = next(self._call_numbers)
        self._open_calls[number] = future, error
        if self._takes_calls:
            self._send({"id": self.id, "call": number, **members})
        else:
            self._refuse_calls()
        asyncio = sys.modules.get("asyncio")
        if asyncio is not None and asyncio._get_running_loop() is not None:
            return asyncio.wrap_future(future)
        return future.result()

    def _end_call(self, reply: Message) -> None:
        future, error = self._open_calls.pop(reply["call"], (None, Exception))
        if future is None:
            return
        if "error" in reply:
            future.set_exception(error(reply["error"]))
        elif "result" in reply:
            future.set_result(reply["result"])
        else:
            future.set_result(binascii.a2b_base64(reply["result_base64"]))

    def _cancel(self) -> None:
        self.cancelled.set()
        self._refuse_calls()

    def _refuse_calls(self) -> None:
        """End every call, and each later one at once, because the node will send no result."""
        self._takes_calls = False
        with contextlib.suppress(KeyError):
            while True:
                self._open_calls.popitem()[1][0].set_exception(Cancelled())

    def charge(self, amount: int | str) -> None:
        """Add to what the task has used of its metered price. The rest of the price is refunded.

        The amount is in atomic units, or in a token's own units, as in "0.25 USDC".
        """
        if isinstance(amount, bool) or not (
            isinstance(amount, str) or hasattr(amount, "__index__")
        ):
            raise TypeError('a charge is a whole number of atomic units, or text like "0.25 USDC"')
        if not isinstance(amount, str) and amount < 0:
            raise ValueError("a charge cannot be negative")
        self._charges.append(amount if isinstance(amount, str) else int(amount))

    def _charge_member(self) -> Message:
        """Return the `charge` of the answer. The node adds up a list, as it knows the token."""
        whole = [amount for amount in self._charges if isinstance(amount, int)]
        parts = [sum(whole), *(amount for amount in self._charges if isinstance(amount, str))]
        return {"charge": parts if parts[1:] else parts[0]} if self._charges else {}


def worker(
    run: Function,
    *,
    attach: Function | None = None,
    abort: Function | None = None,
    health: Function | None = None,
    concurrency: int | None = None,
) -> None:
    """Serve tasks until the node closes standard input.

    `run` is called with the prompt, and also with the Task if `run` has a parameter named `task`.
    It returns text, bytes or a value to be sent as JSON, or it yields the result in parts.
    `attach`, `abort` and `health` are called with the Task alone. Any of the four may be `async`.
    At most `concurrency` calls of `run` are under way at once. With `concurrency=1`, every call of
    `run` is made on the thread that called this function.
    """
    if concurrency is not None and concurrency < 1:
        raise ValueError("concurrency must be at least 1")
    optional = {"attach": attach, "abort": abort, "health": health}
    _Server(run, optional, concurrency).serve()


_pipes: list[BinaryIO] = []


def _redirect_stdio() -> list[BinaryIO]:
    """Return private copies of standard input and output, which carry the protocol.

    Afterwards anything that is printed goes to standard error, even if C code or a child process
    prints it, so a stray print cannot be mistaken for a reply.
    """
    if not _pipes:
        _pipes.extend((os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")))
        os.dup2(2, 1)
        with open(os.devnull, "rb") as null_device:
            os.dup2(null_device.fileno(), 0)
        sys.stdout.flush()
        sys.stdout = sys.stderr
        # End any unfinished line that was printed earlier.
        os.write(_pipes[1].fileno(), b"\n")
        descriptors = [pipe.fileno() for pipe in _pipes]
        os.register_at_fork(after_in_child=lambda: _detach_from_node(descriptors))
    return _pipes


def _detach_from_node(descriptors: Iterable[int]) -> None:
    """Keep a forked child from reading requests, writing replies or holding the pipes open."""
    with open(os.devnull, "r+b", buffering=0) as null_device:
        for descriptor in descriptors:
            os.dup2(null_device.fileno(), descriptor, inheritable=False)


def _is_async(function: Function) -> bool:
    return any(
        inspect.iscoroutinefunction(candidate) or inspect.isasyncgenfunction(candidate)
        for candidate in (function, type(function).__call__)
    )


def _wants_task(function: Function) -> bool:
    try:
        return "task" in list(inspect.signature(function).parameters)[1:]
    except ValueError:  # Some functions written in C have no signature.
        return False


def _base64(data: bytes | bytearray | memoryview) -> str:
    return binascii.b2a_base64(bytes(data), newline=False).decode()


def _to_json(value: object) -> str:
    return json.dumps(_jsonable(value), ensure_ascii=False)


def _jsonable(value: Any) -> Any:
    """Convert a value to the types of JSON, which has neither NaN nor infinity."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {_json_key(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    return _jsonable(_simplified(value))


def _json_key(key: object) -> str:
    converted = _jsonable(key)
    return converted if isinstance(converted, str) else json.dumps(converted, ensure_ascii=False)


def _is_instance(value: object, module: str, *names: str) -> bool:
    """Test for classes without importing their module. A module not yet imported has no values."""
    found = sys.modules.get(module)
    return any(isinstance(value, getattr(found, name, ())) for name in names)


def _simplified(value: Any) -> object:
    """Return a simpler value that stands for one of a type that JSON does not have."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return _base64(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if _is_instance(value, "enum", "Enum"):
        return value.value
    if _is_instance(value, "datetime", "date", "time"):
        return value.isoformat()
    if _is_instance(value, "datetime", "timedelta"):
        return value.total_seconds()
    if isinstance(value, complex) or any(_is_instance(value, *kind) for kind in _WRITTEN_AS_TEXT):
        return str(value)
    if _is_instance(value, "numpy", "floating"):
        return float(value)
    if _is_instance(value, "types", "SimpleNamespace"):
        return vars(value)
    if _is_instance(value, "pydantic.main", "BaseModel"):
        return value.model_dump() if hasattr(value, "model_dump") else value.dict()
    if type(value).__module__.startswith("pydantic"):  # These are URLs, secrets and the like.
        return str(value)
    if (names := _field_names(type(value))) is not None:
        return {name: getattr(value, name) for name in names}
    for method in ("tolist", "to_dict"):  # These are the names in numpy, PyTorch and pandas.
        if hasattr(type(value), method):
            return getattr(value, method)()
    if isinstance(value, (set, frozenset)):
        with contextlib.suppress(TypeError):
            return sorted(value)
    if isinstance(value, Iterable):
        return list(value)
    raise TypeError(f"a value of the type {type(value).__name__} cannot be sent as JSON")


def _field_names(kind: Any) -> Iterable[str] | None:
    """Return the fields of a dataclass, an attrs class or a msgspec Struct."""
    if hasattr(kind, "__dataclass_fields__"):
        return [field.name for field in sys.modules["dataclasses"].fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    return getattr(kind, "__struct_fields__", None)


class _YieldedOutput:
    """Sends and joins what a generator yields. A value other than text or bytes becomes JSON."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._data = bytearray()
        self._is_text = True

    def add(self, part: object) -> None:
        if self._task.cancelled.is_set():
            raise Cancelled
        if isinstance(part, (bytes, bytearray, memoryview)):
            self._data += part
            self._is_text = False
            self._task.output(bytes(part))
        elif part is not None:
            text = part if isinstance(part, str) else _to_json(part) + "\n"
            self._data += text.encode()
            self._task.output(text)
        if len(self._data) > MAX_YIELDED_BYTES:
            raise Failed(f"output is over the limit of {MAX_YIELDED_BYTES} bytes")

    def joined(self) -> object:
        return self._data.decode() if self._is_text else self._data


def _result_of(value: object, task: Task) -> object:
    """Run a generator to its end. If it yields nothing, its return value is the result."""
    if not inspect.isgenerator(value):
        return value
    output = _YieldedOutput(task)
    with contextlib.closing(value):
        while True:
            try:
                output.add(next(value))
            except StopIteration as end:
                return output.joined() or end.value


async def _awaited_result_of(value: object, task: Task) -> object:
    if inspect.isawaitable(value):
        value = await value
    if not inspect.isasyncgen(value):
        return _result_of(value, task)
    output = _YieldedOutput(task)
    try:
        async for part in value:
            output.add(part)
    finally:
        await value.aclose()
    return output.joined()


def _result_reply(value: object) -> Message:
    if isinstance(value, Handle):
        return {"handle": value}
    if isinstance(value, _ResultFile):
        return {"result_file": True}
    if isinstance(value, (bytes, bytearray, memoryview)):
        return {"result_base64": _base64(value)}
    if value is None or isinstance(value, str):
        return {"result": value or ""}
    return {"result": _to_json(value)}


def _error_reply(error: BaseException, may_continue: bool) -> Message:
    """Return the reply for an exception.

    `may_continue` says that the work may be running in another system. An unexpected exception then
    does not prove that the task failed, so the node is told to ask again.
    """
    for kind, member in (
        (Failed, "error"),
        (NotStarted, "not_started"),
        (Cancelled, "cancelled"),
        (Unknown, "unknown"),
        (Retry, "retry"),
    ):
        if isinstance(error, kind):
            return {member: str(error), "log": str(error.__cause__ or "")}
    import traceback

    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    with contextlib.suppress(OSError, ValueError):  # The function may have closed the stream.
        sys.stderr.write(trace)
    # The exception's text may hold a path or a secret, so the buyer is told only its type.
    return {"retry" if may_continue else "error": f"raised {type(error).__name__}", "log": trace}


def _exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        return error.code or 0
    return 1


def _run_loop(loop: Any, until: Any) -> None:
    """Run an event loop until a future is done. A `sys.exit` fails only the task that called it."""
    while not until.done():
        with contextlib.suppress(SystemExit):
            loop.run_until_complete(until)


class _Call:
    """One request, from the moment that it is read until it is answered."""

    def __init__(self, kind: str, task: Task, may_continue: bool) -> None:
        self.kind = kind
        self.task = task
        self.may_continue = may_continue  # See `_error_reply`.
        self.future: Any = None  # The asyncio task, once the call is on the event loop.

    @property
    def cancelled_reply(self) -> Message:
        return {"retry" if self.may_continue else "error": "cancelled"}


class _Server:
    """Reads requests in a thread of its own, and leaves the main thread to `run`.

    Much code works only on the thread that loaded it, or only on the main thread. So the main
    thread runs the event loop if `run` is async. Otherwise the main thread makes each call of `run`
    that arrives while the main thread is free, and any other call gets a new thread.
    """

    def __init__(
        self, run: Function, optional: Mapping[str, Function | None], concurrency: int | None
    ) -> None:
        self._requests, self._replies = _redirect_stdio()
        self._functions = {
            kind: function for kind, function in optional.items() if function is not None
        }
        self._is_async = {kind: _is_async(function) for kind, function in self._functions.items()}
        self._is_async["run"] = _is_async(run)
        self._functions["run"] = (
            (lambda task: run(task.prompt, task=task))
            if _wants_task(run)
            else (lambda task: run(task.prompt))
        )
        self._concurrency = concurrency or (None if self._is_async["run"] else MAX_THREADS)
        self._secrets: dict[str, str] = {}
        self._process_id = os.getpid()
        self._loop: Any = None
        # The calls for the main thread. None says that the server has finished.
        self._for_main: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        # This lock guards the replies and the attributes after it. Each answer notifies the lock.
        self._lock = threading.Condition()
        self._calls: dict[str, _Call] = {}
        self._waiting: deque[_Call] = deque()  # Calls of `run` beyond the concurrency.
        self._run_count = 0
        self._main_call: _Call | None = None

    def serve(self) -> None:
        if self._concurrency is not None:
            self._send({"concurrency": self._concurrency})
        if self._is_async["run"]:
            import asyncio

            self._loop = asyncio.new_event_loop()
            asyncio.set_event_loop(self._loop)
            done = self._loop.create_future()
            self._start_reading(lambda: self._loop.call_soon_threadsafe(done.set_result, None))
            _run_loop(self._loop, done)
        else:
            self._start_reading(lambda: self._for_main.put(None))
            while call := self._for_main.get():
                self._call(call)

    def _start_reading(self, on_finished: Callable[[], object]) -> None:
        def read() -> None:
            try:
                for line in self._requests:
                    if line.strip():
                        self._handle(json.loads(line))
            finally:
                with self._lock:
                    for call in self._calls.values():
                        call.task._refuse_calls()
                    self._lock.wait_for(lambda: not self._calls)
                on_finished()

        threading.Thread(target=read, daemon=True).start()

    def _handle(self, request: Message) -> None:
        kind = request.get("type")
        if kind in self._functions:
            may_continue = kind != "health" and "attach" in self._functions
            self._accept(
                _Call(request["type"], Task(request, self._secrets, self._send), may_continue)
            )
        elif kind == "cancel":
            if call := self._calls.get(request["id"]):
                self._cancel(call)
        elif kind == "reply":
            if call := self._calls.get(request["id"]):
                call.task._end_call(request)
        elif kind == "secrets":
            self._secrets.update(request["secrets"])
        elif kind == "health":
            self._send({"id": request["id"], "result": ""})
        elif kind in ("attach", "abort"):
            self._send({"id": request["id"], "unknown": f"the worker has no `{kind}` function"})

    def _accept(self, call: _Call) -> None:
        with self._lock:
            self._calls[call.task.id] = call
            if call.kind == "run" and self._run_count == self._concurrency:
                self._waiting.append(call)
            else:
                self._start(call)

    def _cancel(self, call: _Call) -> None:
        call.task._cancel()
        with self._lock:
            if call in self._waiting:
                self._waiting.remove(call)
                del self._calls[call.task.id]
                self._send({"id": call.task.id, **call.cancelled_reply})
        if self._loop is not None:
            self._loop.call_soon_threadsafe(lambda: call.future and call.future.cancel())

    def _start(self, call: _Call) -> None:
        """Begin a call on the right thread. The caller holds the lock."""
        self._run_count += call.kind == "run"
        if self._is_async[call.kind]:
            self._await(call, lambda: self._functions[call.kind](call.task))
        elif call.kind == "run" and self._main_call is None:
            self._main_call = call
            self._for_main.put(call)
        else:
            # Threads that the function starts inherit `daemon`, which is False on the main thread.
            thread = threading.Thread(target=self._call, args=(call,), daemon=False)
            try:
                thread.start()
            except RuntimeError as error:
                self._answer(call, {"not_started": "the worker is overloaded", "log": str(error)})

    def _call(self, call: _Call) -> None:
        status = 0
        try:
            value = self._functions[call.kind](call.task)
            if inspect.isawaitable(value) or inspect.isasyncgen(value):
                self._await(call, lambda: value)  # A decorator or a lambda may return a coroutine.
                return
            reply = _result_reply(_result_of(value, call.task))
        except BaseException as error:  # noqa: BLE001 - any exception fails only its own task.
            reply, status = _error_reply(error, call.may_continue), _exit_status(error)
        if os.getpid() != self._process_id:
            os._exit(status)  # The function has forked, and this child has left the function.
        self._answer(call, reply)

    def _await(self, call: _Call, make_value: Callable[[], object]) -> None:
        """Finish a call on the event loop, which gets a thread of its own if `run` is plain."""
        import asyncio

        async def reply() -> Message:
            try:
                return _result_reply(await _awaited_result_of(make_value(), call.task))
            except asyncio.CancelledError:
                raise
            except BaseException as error:  # noqa: BLE001 - any exception fails only its own task.
                return _error_reply(error, call.may_continue)

        def answer(future: Any) -> None:
            self._answer(call, call.cancelled_reply if future.cancelled() else future.result())

        def start() -> None:
            call.future = self._loop.create_task(reply())
            call.future.add_done_callback(answer)
            if call.task.cancelled.is_set():
                call.future.cancel()

        with self._lock:
            if self._main_call is call:
                self._main_call = None
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                arguments = self._loop, self._loop.create_future()
                threading.Thread(target=_run_loop, args=arguments, daemon=True).start()
        self._loop.call_soon_threadsafe(start)

    def _answer(self, call: _Call, reply: Message) -> None:
        """Free the call's place before the reply goes out, since the next task follows at once."""
        with self._lock:
            if self._main_call is call:
                self._main_call = None
            self._run_count -= call.kind == "run"
            del self._calls[call.task.id]
            self._send({"id": call.task.id, **reply, **call.task._charge_member()})
            if call.kind == "run" and self._waiting:
                self._start(self._waiting.popleft())
            self._lock.notify()

    def _send(self, message: Message) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._lock:
            self._replies.write(line)
            self._replies.flush()
