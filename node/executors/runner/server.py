"""The runner, which runs programs for one connection and ends them when that connection closes.

systemd holds the listening socket, and starts a new runner for the daemon's next connection. The
runner has the same user as the tasks, so a task could trace a runner that has not yet made itself
undumpable. That cannot happen, because systemd kills everything in the old runner's control group
before it starts the new runner.
"""

import logging
import os
import shutil
import signal
import socket
import stat
import struct
from contextlib import suppress
from pathlib import Path

import trio
from msgspec.structs import replace

from tallynode.config import layout
from tallynode.node.executors import outcomes
from tallynode.node.executors.dumpable import make_undumpable
from tallynode.node.executors.launcher import (
    Job,
    JobEvent,
    Log,
    NoAnswer,
    Outcome,
    Progress,
    Report,
)
from tallynode.node.executors.local import LocalLauncher, open_local_launcher
from tallynode.node.executors.runner import protocol
from tallynode.node.executors.sandbox.directories import temporary_files
from tallynode.node.support.errors import Refused, first_error
from tallynode.node.support.sd_notify import Notifier

log = logging.getLogger(__name__)

# Fixed by Linux and systemd.
_CREDENTIALS = struct.Struct("iII")  # The process id, user id and group id of SO_PEERCRED.
_PASSED_DESCRIPTOR = 3

HEARTBEAT_SECS = 10.0
_CHUNK_BYTES = 1 << 20
_MAX_WAITING_REPORT_BYTES = 1 << 20  # Beyond this, reports of progress and logs are dropped.


class _Session:
    """Serves the calls of one connection with a local launcher."""

    def __init__(self, stream: trio.SocketStream, launcher: LocalLauncher) -> None:
        self._stream = stream
        self._launcher = launcher
        self._sending = trio.Lock()
        self._cancels: dict[int, trio.Event] = {}
        # Events that wait to be sent. A job's reply waits behind them.
        self._reports = bytearray()
        self._has_reports = trio.Event()
        self._programs_seen = 0

    async def serve(self) -> None:
        await self._send(protocol.RunnerHello(protocol.VERSION))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._send_reports)
            nursery.start_soon(self._watch_states)
            try:
                async for request in protocol.MessageReader(self._stream, protocol.DAEMON_MESSAGES):
                    self._handle(request, nursery)
            except protocol.BadMessage as error:
                log.error("closing the connection to the daemon: %s", error)
            finally:
                # Ending the programs takes time. Close first, so that the daemon keeps new jobs
                # for the next runner and does not lose them here.
                self._stream.socket.close()
            nursery.cancel_scope.cancel()

    def _handle(self, request: protocol.DaemonMessage, nursery: trio.Nursery) -> None:
        match request:
            case protocol.RunJob():
                self._cancels[request.call] = trio.Event()
                nursery.start_soon(self._run, request)
            case protocol.RunHook():
                nursery.start_soon(self._ask, request)
            case protocol.CancelJob() if request.call in self._cancels:
                self._cancels[request.call].set()
            case protocol.RespondToJob():
                self._launcher.respond(request.job_id, request.result)
            case protocol.KeepPrograms():
                logging.getLogger("tallynode.node.executors").setLevel(request.log_level)
                self._launcher.keep(request.programs)
                self._programs_seen += 1
                self._report_states()

    def _report(self, message: protocol.RunnerMessage) -> None:
        self._reports += protocol.pack(message)
        self._has_reports.set()

    def _report_states(self) -> None:
        not_ready = list(self._launcher.states.not_ready.items())
        self._report(protocol.StatesReport(not_ready, self._programs_seen))

    async def _watch_states(self) -> None:
        while True:
            self._report_states()
            await self._launcher.states.wait_for_change()

    async def _send_reports(self) -> None:
        while True:
            with trio.move_on_after(HEARTBEAT_SECS):
                await self._has_reports.wait()
            self._has_reports = trio.Event()
            await self._send(protocol.Heartbeat())

    async def _run(self, request: protocol.RunJob) -> None:
        job, cancel = request.job, self._cancels[request.call]

        def report(event: JobEvent) -> None:
            is_behind = len(self._reports) > _MAX_WAITING_REPORT_BYTES
            if not (is_behind and isinstance(event, Progress | Log)):
                self._report(protocol.JobReport(request.call, event))

        if job.result_file is None:
            outcome = await self._launcher.run(job, cancel, report)
        else:
            outcome = await self._run_with_file(request.call, job, cancel, report)
        del self._cancels[request.call]
        await self._send(protocol.RunnerReply(request.call, outcome=outcome))

    async def _run_with_file(
        self, call: int, job: Job, cancel: trio.Event, report: Report
    ) -> Outcome:
        """Run a job with a scratch file for its result, and send that file to the daemon.

        The tasks' user cannot write to the `result_file` that the daemon has chosen.
        """
        try:
            sandbox = job.program.sandbox
            scratch = self._launcher.temporary_directory(sandbox) if sandbox else temporary_files()
        except OSError as error:
            return outcomes.not_started(f"there is no place for the result file: {error}")
        # The file has no directory of its own, because a task could replace that with a link.
        path = os.path.join(scratch, f"result-{os.urandom(16).hex()}")
        try:
            outcome = await self._launcher.run(replace(job, result_file=path), cancel, report)
            if outcome.in_file and (
                failure := await self._send_result_file(call, path, job, cancel)
            ):
                return replace(failure, log=outcome.log)
            return outcome
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(_remove, path)

    async def _send_result_file(
        self, call: int, path: str, job: Job, cancel: trio.Event
    ) -> Outcome | None:
        """Return None if the whole file was sent, or else the outcome that the job must have."""
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return outcomes.NO_RESULT_FILE
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                return outcomes.NO_RESULT_FILE
            size = 0
            while not cancel.is_set():
                data = await trio.to_thread.run_sync(os.read, descriptor, _CHUNK_BYTES)
                if (size := size + len(data)) > job.max_output_bytes:
                    return outcomes.too_much_output(job)
                # The last chunk is empty. It is sent too, so that an empty result creates its file.
                await self._send(protocol.ResultChunk(call, data))
                if not data:
                    return None
            return outcomes.CANCELLED
        except OSError as error:
            return outcomes.not_stored(error.strerror or str(error))
        finally:
            os.close(descriptor)

    async def _ask(self, request: protocol.RunHook) -> None:
        reply = protocol.RunnerReply(request.call)
        try:
            reply.answer = await self._launcher.ask(request.program, request.document)
        except NoAnswer as error:
            reply.why_no_answer = str(error)
        await self._send(reply)

    async def _send(self, message: protocol.RunnerMessage) -> None:
        """Send the reports that are waiting, and then the message."""
        async with self._sending:
            reports, self._reports = self._reports, bytearray()
            # The loop in `serve` also sees that the connection is gone, and ends the session.
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self._stream.send_all(reports + protocol.pack(message))


def _remove(path: str) -> None:
    """Remove whatever a task has left in the place of its result file."""
    with suppress(OSError):
        os.unlink(path)
    shutil.rmtree(path, ignore_errors=True)


async def _accept_daemon(listener: trio.SocketListener) -> trio.SocketStream:
    """Accept only the user who owns the socket's file, even if the file's mode allows others."""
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


async def _is_responsive() -> bool:
    """The check for systemd's watchdog. Being called at all proves that the event loop runs."""
    return True


async def _serve(sock: socket.socket, directory: Path) -> None:
    listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
    notifier, status = Notifier(), "Running the daemon's programs"
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_stop_on_signal, nursery.cancel_scope)
        nursery.start_soon(notifier.feed_watchdog, _is_responsive, lambda: status)
        notifier.ready(status)
        async with (
            await _accept_daemon(listener) as stream,
            open_local_launcher(directory, Path(f"{Path.home()}.{layout.HOMES}")) as launcher,
        ):
            await _Session(stream, launcher).serve()
        nursery.cancel_scope.cancel()


def run(directory: Path) -> None:
    """Serve one connection on the socket that systemd has passed to this process."""
    if (os.environ.get("LISTEN_PID"), os.environ.get("LISTEN_FDS")) != (str(os.getpid()), "1"):
        raise Refused("no_socket", "the runner is started by its socket unit, not by hand")
    make_undumpable("runner")
    with socket.socket(fileno=_PASSED_DESCRIPTOR) as sock:
        sock.set_inheritable(False)
        try:
            trio.run(_serve, sock, directory)
        except* Refused as group:
            raise first_error(group) from None
