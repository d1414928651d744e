"""Tells systemd how this process is doing, and feeds systemd's watchdog."""

import logging
import os
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager

import trio

log = logging.getLogger(__name__)

SEND_SECS = 5.0
STATUS_SECS = 2.0
FEEDS_PER_PERIOD = 4  # How often the watchdog is fed within each WatchdogSec.
_USECS = 1_000_000
# While a stop waits for tasks, each message from `feed_watchdog` moves systemd's stop deadline this
# far ahead. The stop may thus last as long as the tasks, and a daemon that hangs is still killed.
STOP_STEP_SECS = 90
_EXTEND_STOP = f"EXTEND_TIMEOUT_USEC={STOP_STEP_SECS * _USECS}"


class Notifier:
    """Sends sd_notify messages. Without $NOTIFY_SOCKET, its methods do nothing."""

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        address = environment.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._failing = False
        self._stopping = False
        usecs, pid = environment.get("WATCHDOG_USEC", ""), environment.get("WATCHDOG_PID")
        watched = usecs.isdecimal() and pid in (None, str(os.getpid()))
        self.watchdog_secs = int(usecs) / _USECS if watched else 0.0

    def starting(self, status: str, within_secs: float) -> None:
        self._send(f"STATUS={status}", f"EXTEND_TIMEOUT_USEC={int(within_secs * _USECS)}")

    def ready(self, status: str) -> None:
        self._send("READY=1", f"STATUS={status}")

    async def feed_watchdog(
        self, is_alive: Callable[[], Awaitable[bool]], status: Callable[[], str]
    ) -> None:
        """Send the status and a keep-alive message regularly, whenever `is_alive` returns True.

        This runs on the event loop, so systemd also notices an event loop that is blocked.
        """
        pause = min(STATUS_SECS, self.watchdog_secs / FEEDS_PER_PERIOD or STATUS_SECS)
        while self._address:
            await trio.sleep(pause)
            if await is_alive():
                lines = [f"STATUS={status()}"]
                if self.watchdog_secs:
                    lines.append("WATCHDOG=1")
                if self._stopping:
                    lines.append(_EXTEND_STOP)
                self._send(*lines)

    @contextmanager
    def reloading(self) -> Iterator[None]:
        """Report a reload. The node is ready afterwards, even if the new config was refused."""
        if self._stopping:
            yield
            return
        self._send("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            yield
        finally:
            self._send("READY=1")

    def stopping(self, status: str) -> None:
        """Report a stop. From here on `feed_watchdog` also asks systemd to keep waiting."""
        self._stopping = True
        self._send("STOPPING=1", f"STATUS={status}", _EXTEND_STOP)

    def _send(self, *lines: str) -> None:
        if not self._address:
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
                sock.settimeout(SEND_SECS)
                sock.sendto("\n".join(lines).encode(errors="replace"), self._address)
        except OSError as error:
            if not self._failing:
                log.warning("cannot notify systemd at %r: %s", self._address, error)
            self._failing = True
        else:
            self._failing = False
