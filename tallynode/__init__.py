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
import inspect
import json
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, BinaryIO

__all__ = ["Cancelled", "Failed", "Handle", "NotStarted", "Retry", "Task", "Unknown", "worker"]

MAX_THREADS = 1024
_CANCEL_POLL_SECS = 0.1

Function = Callable[..., Any]
Message = dict[str, Any]


class Failed(Exception):
    """Raise this to fail the task. The buyer reads the exception's text."""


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

    def __init__(self, request: Message, secrets: Mapping[str, str]) -> None:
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
    It returns text, bytes, or anything that JSON can hold. `attach`, `abort` and `health` are
    called with the Task alone. Any of the four may be `async`. At most `concurrency` calls of `run`
    are under way at once.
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
        _pipes[1].write(b"\n")  # End any unfinished line that was printed earlier.
    return _pipes


def _is_async(function: Function) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _wants_task(function: Function) -> bool:
    try:
        return "task" in list(inspect.signature(function).parameters)[1:]
    except ValueError:  # Some functions written in C have no signature.
        return False


def _result_reply(value: object) -> Message:
    if isinstance(value, Handle):
        return {"handle": value}
    if isinstance(value, _ResultFile):
        return {"result_file": True}
    if isinstance(value, (bytes, bytearray)):
        return {"result_base64": binascii.b2a_base64(value, newline=False).decode()}
    if value is None or isinstance(value, str):
        return {"result": value or ""}
    return {"result": json.dumps(value, ensure_ascii=False)}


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
    sys.stderr.write(trace)
    # The exception's text may hold a path or a secret, so the buyer is told only its type.
    return {"retry" if may_continue else "error": f"raised {type(error).__name__}", "log": trace}


async def _reply_when_done(work: Awaitable[object], may_continue: bool) -> Message:
    try:
        return _result_reply(await work)
    except SystemExit as error:  # This would end the event loop, and every other task with it.
        return _error_reply(error, may_continue)


class _Server:
    """Reads requests, and calls plain functions in threads and async functions on asyncio."""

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
        self._concurrency = concurrency
        self._secrets: dict[str, str] = {}
        self._lock = threading.Lock()
        # Each running task by its id, with the function that cancels its call.
        self._running: dict[str, tuple[Task, Callable[[], object]]] = {}
        self._threads: dict[bool, Any] = {}  # The thread pool of `run`, and that of the others.
        self._background_loop: Any = None

    def serve(self) -> None:
        if any(self._is_async.values()):
            import asyncio

            asyncio.run(self._serve_async())
        else:
            for request in self._read():
                self._handle(request)
        for threads in self._threads.values():
            threads.shutdown()

    def _read(self) -> Iterator[Message]:
        return (json.loads(line) for line in self._requests if line.strip())

    async def _serve_async(self) -> None:
        import asyncio

        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        self._slots = asyncio.Semaphore(self._concurrency or sys.maxsize)
        self._calls: set[asyncio.Task[Any]] = set()

        def read() -> None:
            try:
                for request in self._read():
                    loop.call_soon_threadsafe(self._handle, request)
            finally:
                loop.call_soon_threadsafe(closed.set)

        threading.Thread(target=read, daemon=True).start()
        await closed.wait()
        if self._calls:
            await asyncio.wait(self._calls)

    def _handle(self, request: Message) -> None:
        kind = request.get("type")
        if kind in self._functions:
            self._start(request["type"], Task(request, self._secrets))
        elif kind == "cancel":
            if found := self._running.get(request["id"]):
                task, cancel_call = found
                task.cancelled.set()
                cancel_call()
        elif kind == "secrets":
            self._secrets.update(request["secrets"])
        elif kind == "health":
            self._send({"id": request["id"], "result": ""})
        elif kind in ("attach", "abort"):
            self._send({"id": request["id"], "unknown": f"the worker has no `{kind}` function"})

    def _start(self, kind: str, task: Task) -> None:
        may_continue = kind != "health" and "attach" in self._functions
        call = (self._call_async if self._is_async[kind] else self._call_in_thread)(
            kind, task, may_continue
        )
        self._running[task.id] = task, call.cancel

        def answer(_: object) -> None:
            if call.cancelled():
                reply = {"retry" if may_continue else "error": "cancelled"}
            elif (error := call.exception()) is not None:
                reply = _error_reply(error, may_continue)
            else:
                reply = call.result()
            del self._running[task.id]
            self._send({"id": task.id, **reply})

        call.add_done_callback(answer)

    def _call_in_thread(self, kind: str, task: Task, may_continue: bool) -> Any:
        """`run` has a pool of its own, so that a health check never waits behind tasks."""
        is_run = kind == "run"
        if is_run not in self._threads:
            from concurrent.futures import ThreadPoolExecutor

            limit = self._concurrency if is_run else None
            self._threads[is_run] = ThreadPoolExecutor(limit or MAX_THREADS)

        def call() -> Message:
            if inspect.isawaitable(value := self._functions[kind](task)):
                return self._wait_for(value, task, may_continue)
            return _result_reply(value)

        return self._threads[is_run].submit(call)

    def _wait_for(self, work: Awaitable[object], task: Task, may_continue: bool) -> Message:
        """Finish an awaitable that a plain function returned, as a decorator or a lambda may."""
        import asyncio

        async def watch() -> Message:
            running = asyncio.create_task(_reply_when_done(work, may_continue))
            while not (running.done() or task.cancelled.is_set()):
                await asyncio.wait([running], timeout=_CANCEL_POLL_SECS)
            running.cancel()
            return await running

        with self._lock:
            if self._background_loop is None:
                self._background_loop = asyncio.new_event_loop()
                threading.Thread(target=self._background_loop.run_forever, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(watch(), self._background_loop).result()

    def _call_async(self, kind: str, task: Task, may_continue: bool) -> Any:
        import asyncio

        async def call() -> Message:
            if kind != "run":
                return await _reply_when_done(self._functions[kind](task), may_continue)
            async with self._slots:
                return await _reply_when_done(self._functions[kind](task), may_continue)

        running = asyncio.create_task(call())
        self._calls.add(running)
        running.add_done_callback(self._calls.discard)
        return running

    def _send(self, reply: Message) -> None:
        line = json.dumps(reply).encode() + b"\n"
        with self._lock:
            self._replies.write(line)
            self._replies.flush()
