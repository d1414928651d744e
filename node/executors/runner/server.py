"""The runner: runs programs for one connection of one daemon, and ends them all when it closes.

systemd holds the listening socket. It kills whatever a runner leaves in its control group before
it starts the next, so no task is alive while a runner starts and is still open to its own user.
"""

import logging
import os
import shutil
import signal
import socket
import stat
import struct
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio
from attrs import evolve

from tallynode.node.executors import outcomes
from tallynode.node.executors.dumpable import close_to_tasks
from tallynode.node.executors.launcher import Job, Launcher, NoAnswer, Outcome
from tallynode.node.executors.local import open_local_launcher
from tallynode.node.executors.runner import protocol
from tallynode.node.executors.spool import NO_RESULT_FILE, unstored
from tallynode.node.support import watchdog
from tallynode.node.support.errors import Refused
from tallynode.node.support.sd_notify import Notifier

log = logging.getLogger(__name__)

# Fixed by Linux and systemd.
_CREDENTIALS = struct.Struct("iII")  # Process, user, group.
_PASSED_DESCRIPTOR = 3

_PIECE_BYTES = 1 << 20
_SCRATCH = "/var/tmp"  # On disk, unlike many a /tmp. The unit has its own, and clears it.


class _Session:
    def __init__(self, stream: trio.SocketStream, launcher: Launcher) -> None:
        self._stream = stream
        self._launcher = launcher
        self._sending = trio.Lock()
        self._cancels: dict[int, trio.Event] = {}

    async def serve(self) -> None:
        await self._send(protocol.Hello(protocol.VERSION))
        async with trio.open_nursery() as nursery:
            try:
                async for request in protocol.Reader(self._stream, protocol.REQUESTS):
                    self._take(request, nursery)
            except protocol.BadFrame as error:
                log.error("hanging up on the daemon: %s", error)
            finally:
                # At once, so that no job is sent here, and lost, while the programs are ended.
                self._stream.socket.close()
            nursery.cancel_scope.cancel()

    def _take(self, request: protocol.Request, nursery: trio.Nursery) -> None:
        match request:
            case protocol.Run():
                self._cancels[request.call] = trio.Event()
                nursery.start_soon(self._run, request)
            case protocol.Ask():
                nursery.start_soon(self._ask, request)
            case protocol.Cancel() if request.call in self._cancels:
                self._cancels[request.call].set()
            case protocol.Keep():
                logging.getLogger("tallynode.node.executors").setLevel(request.log_level)
                self._launcher.keep(request.programs)

    async def _run(self, request: protocol.Run) -> None:
        job, cancel = request.job, self._cancels[request.call]
        if job.result_file is None:
            ending = await self._launcher.run(job, cancel)
        else:
            ending = await self._run_with_file(request.call, job, cancel)
        del self._cancels[request.call]
        await self._send(protocol.Reply(request.call, ending=ending))

    async def _run_with_file(self, call: int, job: Job, cancel: trio.Event) -> Outcome:
        """Tasks cannot write where the daemon wants the result, so it goes there in pieces."""
        try:
            scratch = tempfile.mkdtemp(prefix="tallynode-", dir=os.environ.get("TMPDIR", _SCRATCH))
        except OSError as error:
            return outcomes.not_started(f"there is no place for its result: {error}")
        path = os.path.join(scratch, "result")
        try:
            ending = await self._launcher.run(evolve(job, result_file=path), cancel)
            if ending.in_file and (failure := await self._pour(call, path, job, cancel)):
                return evolve(failure, log=ending.log)
            return ending
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(partial(shutil.rmtree, scratch, ignore_errors=True))

    async def _pour(self, call: int, path: str, job: Job, cancel: trio.Event) -> Outcome | None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return NO_RESULT_FILE
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                return NO_RESULT_FILE
            size = 0
            while not cancel.is_set():
                data = await trio.to_thread.run_sync(os.read, descriptor, _PIECE_BYTES)
                if (size := size + len(data)) > job.max_output_bytes:
                    return outcomes.too_much_output(job)
                await self._send(protocol.Piece(call, data))  # An empty one makes an empty file.
                if not data:
                    return None
            return outcomes.CANCELLED
        except OSError as error:
            return unstored(error.strerror or str(error))
        finally:
            os.close(descriptor)

    async def _ask(self, request: protocol.Ask) -> None:
        reply = protocol.Reply(request.call)
        try:
            reply.answer = await self._launcher.ask(
                request.argv, request.directory, request.document
            )
        except NoAnswer as error:
            reply.why_no_answer = str(error)
        await self._send(reply)

    async def _send(self, message: protocol.Said) -> None:
        async with self._sending:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):  # The reader knows.
                await self._stream.send_all(protocol.pack(message))


async def _accept_daemon(listener: trio.SocketListener) -> trio.SocketStream:
    """The daemon's user is the one who owns the socket's file, whatever its mode."""
    owner = os.stat(listener.socket.getsockname()).st_uid
    while True:
        stream = await listener.accept()
        peer = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, _ = _CREDENTIALS.unpack(peer)
        if uid == owner:
            return stream
        log.warning("refused process %d of user %d, which is not the daemon's", pid, uid)
        await stream.aclose()


async def _stop_on_signal(scope: trio.CancelScope) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        await anext(signals)
        scope.cancel()


async def _loop_turns() -> bool:
    return True


async def _serve(sock: socket.socket, directory: Path) -> None:
    listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
    notifier, status = Notifier(), "Running the daemon's programs"
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_stop_on_signal, nursery.cancel_scope)
        nursery.start_soon(watchdog.feed, notifier, _loop_turns, lambda: status)
        notifier.ready(status)
        async with (
            await _accept_daemon(listener) as stream,
            open_local_launcher(directory) as launcher,
        ):
            await _Session(stream, launcher).serve()
        nursery.cancel_scope.cancel()


def run(directory: Path) -> None:
    if (os.environ.get("LISTEN_PID"), os.environ.get("LISTEN_FDS")) != (str(os.getpid()), "1"):
        raise Refused("no_socket", "the runner is started by its socket unit, not by hand")
    close_to_tasks("runner")
    with socket.socket(fileno=_PASSED_DESCRIPTOR) as sock:
        sock.set_inheritable(False)
        trio.run(_serve, sock, directory)
