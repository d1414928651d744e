"""A small blocking HTTP/2 client of the admin socket. Several requests can be open at once."""

import json
import select
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, overload
from urllib.parse import urlencode

import msgspec
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes

from tallynode.client.address import socket_address
from tallynode.client.failure import Exit, Failure
from tallynode.wire.admin.endpoint import Endpoint, NoFields, ReplyT, RequestT

# A request may take hours, so it has no deadline. Instead, the client sends a ping after each
# SILENCE_SECS without data, and gives up after MAX_SILENCES such periods in a row.
SILENCE_SECS = 10
MAX_SILENCES = 3
WINDOW_BYTES = 1 << 22
READ_BYTES = 1 << 18

# The client writes only the four headers of a request, and reads only the status of a reply, so
# h2's checks of headers would cost time on every call and could find nothing that matters.
_H2_CONFIG = H2Configuration(
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)


class NoDaemon(Failure):
    """No daemon is listening on the socket, so no request was sent."""

    def __init__(self, path: Path, start_command: str) -> None:
        hint = f"Start it with `{start_command}`, or name another node with --config."
        super().__init__("no_daemon", f"no daemon is listening on {path}\n{hint}", Exit.NO_DAEMON)


class DaemonLost(Failure):
    """The connection failed during a call, so the request may or may not have taken effect."""

    def __init__(self, how: str) -> None:
        detail = f"the daemon {how}\nThe request may or may not have taken effect."
        super().__init__("daemon_lost", detail, Exit.NO_DAEMON)


def _failure_of(body: bytes) -> Failure:
    problem = json.loads(body)
    code = problem["code"]
    failure = Failure(
        code, problem["detail"], Exit.BAD_CONFIG if code == "bad_config" else Exit.FAILED
    )
    failure.problem = problem
    return failure


class PendingCall(Generic[ReplyT]):
    """A call that has been started, and as much of its reply as has arrived."""

    def __init__(self, endpoint: Endpoint[Any, ReplyT], request_body: bytes) -> None:
        self._endpoint = endpoint
        self.unsent = memoryview(request_body)
        self.stream_id = 0
        self.status = b""
        self.reply = bytearray()
        self.ended = False

    def body(self) -> bytes:
        """Return the undecoded reply of a call that has ended. Raises Failure for an error."""
        if self.status != b"200":
            raise _failure_of(bytes(self.reply))
        return bytes(self.reply)

    def result(self) -> ReplyT:
        """Return the reply of a call that has ended. Raises Failure for an error."""
        body: Any = self.body()
        return body if self._endpoint.reply is bytes else self._decode(body)

    def take_events(self) -> list[ReplyT]:
        """Return the lines that a stream has completed since this method was last called."""
        if self.status != b"200":
            return []
        *lines, self.reply = self.reply.split(b"\n")
        return [self._decode(line) for line in lines if line]

    def _decode(self, data: bytes | bytearray) -> ReplyT:
        try:
            return msgspec.json.decode(data, type=self._endpoint.reply)
        except msgspec.DecodeError as error:
            detail = (
                f"the daemon's reply to {self._endpoint} cannot be read: {error}\n"
                "If tallynode was upgraded while the daemon ran, restart the daemon."
            )
            raise Failure("bad_reply", detail) from None


def _encode(endpoint: Endpoint[RequestT, Any], request: RequestT) -> tuple[str, bytes]:
    """Return the target (the path and query) and the body. Fields that are None are left out."""
    is_upload = endpoint.method == "PUT"
    members = msgspec.to_builtins(request, builtin_types=(bytes,) if is_upload else ())
    fields = {name: value for name, value in members.items() if value is not None}
    if endpoint.method == "POST":
        return endpoint.path, msgspec.json.encode(fields)
    body = fields.pop("data", b"") if is_upload else b""
    return f"{endpoint.path}?{urlencode(fields)}" if fields else endpoint.path, body


class AdminClient:
    """One blocking connection to a daemon's admin socket. Its methods raise Failure.

    `call` makes one call and waits for the reply. To have several calls in progress, `begin` each
    of them, and then use `wait` or `advance`.
    """

    def __init__(self, path: Path, start_command: str = "tallynode run") -> None:
        try:
            self._socket = socket.socket(socket.AF_UNIX)
        except OSError as error:  # For example, the process has run out of file descriptors.
            raise Failure("daemon_unreachable", str(error), Exit.NO_DAEMON) from None
        self._socket.settimeout(SILENCE_SECS)
        try:
            with socket_address(path) as address:
                self._socket.connect(address)
        except OSError as error:
            self.close()
            if isinstance(error, FileNotFoundError | NotADirectoryError | ConnectionRefusedError):
                raise NoDaemon(path, start_command) from None
            detail = f"cannot connect to {path}: {error.strerror or error}"
            if isinstance(error, PermissionError):
                detail += "\nRun the command as the user that the daemon runs as."
            raise Failure("daemon_unreachable", detail, Exit.NO_DAEMON) from None
        self._socket.setblocking(False)
        self.failure: Failure | None = None  # This is set once the connection is unusable.
        self.answered_at: float | None = None  # The monotonic time of the daemon's latest bytes.
        self._outbox = bytearray()
        self._open: dict[int, PendingCall[Any]] = {}
        self._silences, self._silent_since = 0, time.monotonic()
        self._h2 = H2Connection(_H2_CONFIG)
        self._h2.initiate_connection()
        self._h2.update_settings(
            {
                SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES,
                SettingCodes.MAX_FRAME_SIZE: READ_BYTES,
            }
        )
        self._h2.max_inbound_frame_size = READ_BYTES
        self._h2.increment_flow_control_window(WINDOW_BYTES)

    def close(self) -> None:
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent_bytes(self) -> bool:
        return bool(self._outbox)

    def secs_until_ping(self) -> float:
        """Return how long a caller may wait on the socket before it must call `advance`."""
        return max(0.0, self._silent_since + SILENCE_SECS - time.monotonic())

    @overload
    def call(self, endpoint: Endpoint[NoFields, ReplyT]) -> ReplyT: ...

    @overload
    def call(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> ReplyT: ...

    def call(self, endpoint: Endpoint[Any, ReplyT], request: Any = None) -> ReplyT:
        """Send one request, and return its reply."""
        return self.wait(self.begin(endpoint, NoFields() if request is None else request))

    def begin(self, endpoint: Endpoint[RequestT, ReplyT], request: RequestT) -> PendingCall[ReplyT]:
        """Queue a request. It is sent by the next `wait` or `advance`."""
        target, body = _encode(endpoint, request)
        pending = PendingCall(endpoint, body)
        self._open_stream(endpoint.method, target, pending)
        return pending

    def wait(self, pending: PendingCall[ReplyT]) -> ReplyT:
        """Wait until a call has ended, and return its reply."""
        while not pending.ended:
            self.advance()
        return pending.result()

    def abandon(self, pending: PendingCall[Any]) -> None:
        """Stop waiting for a call's reply. The daemon may still carry the request out."""
        if self._open.pop(pending.stream_id, None) is not None and self.failure is None:
            self._h2.reset_stream(pending.stream_id, ErrorCodes.CANCEL)
            self.flush()

    def advance(self, seconds: float | None = None) -> None:
        """Send what can be sent, and process the daemon's next bytes. Wait at most `seconds`."""
        if self.failure is None:
            try:
                self.flush()
                if data := self._receive(seconds):
                    for event in self._h2.receive_data(data):
                        self._handle(event)
                    self.answered_at = self._silent_since
            except TimeoutError:
                self.failure = DaemonLost("has stopped answering")
            except (OSError, EOFError):
                self.failure = DaemonLost("went away before it answered")
            except ProtocolError as error:
                self.failure = DaemonLost(f"broke the protocol: {error}")
            except Failure as failure:
                self.failure = failure
        if self.failure is not None:
            raise self.failure

    def _open_stream(self, method: str, target: str, pending: PendingCall[Any]) -> None:
        if self.failure is not None:
            raise self.failure
        stream_id = pending.stream_id = self._h2.get_next_available_stream_id()
        headers = {":method": method, ":scheme": "http", ":authority": "localhost", ":path": target}
        self._h2.send_headers(stream_id, list(headers.items()), end_stream=not pending.unsent)
        self._open[stream_id] = pending

    def flush(self) -> None:
        """Send as much as the socket takes without waiting."""
        if self.failure is not None:
            return
        h2 = self._h2
        for stream_id, pending in self._open.items():
            while pending.unsent and (
                size := min(h2.local_flow_control_window(stream_id), h2.max_outbound_frame_size)
            ):
                h2.send_data(
                    stream_id, pending.unsent[:size], end_stream=len(pending.unsent) <= size
                )
                pending.unsent = pending.unsent[size:]
        self._outbox += h2.data_to_send()
        # If the daemon has closed the connection, the next read shows that, and any reason it sent.
        with suppress(OSError):
            while self._outbox:
                del self._outbox[: self._socket.send(self._outbox)]

    def _receive(self, seconds: float | None) -> bytes:
        left = self.secs_until_ping()
        poller = select.poll()
        poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._outbox else 0))
        if ready := poller.poll(1000 * (left if seconds is None else min(left, seconds))):
            if ready[0][1] == select.POLLOUT:
                return b""
            self._silences, self._silent_since = 0, time.monotonic()
            if data := self._socket.recv(READ_BYTES):
                return data
            raise EOFError
        if seconds is None or left <= seconds:
            self._silences, self._silent_since = self._silences + 1, time.monotonic()
            if self._silences >= MAX_SILENCES:
                raise TimeoutError
            self._h2.ping(bytes(8))
            self.flush()
        return b""

    def _handle(self, event: events.Event) -> None:
        match event:
            case events.ResponseReceived():
                self._open[event.stream_id].status = dict(event.headers)[b":status"]
            case events.DataReceived():
                self._open[event.stream_id].reply += event.data
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case events.StreamEnded():
                self._open.pop(event.stream_id).ended = True
            case events.ConnectionTerminated(error_code=ErrorCodes.ENHANCE_YOUR_CALM):
                reason = (event.additional_data or b"").decode(errors="replace")
                detail = f"the daemon is busy: {reason}\nNothing was done. Try again."
                raise Failure("daemon_busy", detail)
            case events.StreamReset() if event.stream_id not in self._open:
                pass  # The daemon has answered, and does not want the rest of the request.
            case events.ConnectionTerminated() | events.StreamReset():
                raise EOFError
