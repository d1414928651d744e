"""A process of the Net driver, and the requests that are waiting for its replies."""

import itertools
import json
import subprocess
import threading
from concurrent.futures import Future
from contextlib import suppress

from tests.support.external import ROOT, net_python

START_TIMEOUT_SECS = 40


class NetError(Exception):
    """An operation of the Net driver failed. A refusal of a payment has a `schematic`."""

    def __init__(self, message, schematic=None):
        super().__init__(message)
        self.message, self.schematic = message, schematic


class NetProcess:
    """Runs tests/support/net_driver, and appends its standard error to `stderr.log`.

    `flags` go to the driver. `wrapper` is a command, such as strace, that runs the driver.
    """

    def __init__(self, version, directory, flags=(), wrapper=()):
        driver = [net_python(version), "-m", "tests.support.net_driver"]
        command = [*wrapper, *driver, "--state", directory.resolve(), *flags]
        directory.mkdir(parents=True, exist_ok=True)
        self._log = directory / "stderr.log"
        with self._log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(command, cwd=ROOT, text=True, **pipes)
        self._ids = itertools.count(1)
        self._send_lock, self._pending_lock = threading.Lock(), threading.Lock()
        self._exited = False
        greeting = Future()
        self._pending = {0: greeting}
        threading.Thread(target=self._read_replies, daemon=True).start()
        try:
            self.identity = greeting.result(START_TIMEOUT_SECS)
        except BaseException:
            self.kill()
            raise

    def send(self, op, **arguments):
        """Start an operation, and return a Future of its result."""
        future = Future()
        with self._pending_lock:
            if self._exited:
                raise self._exit_error()
            request_id = next(self._ids)
            self._pending[request_id] = future
        # A broken pipe means that the driver has died. The reading thread then fails the future.
        with self._send_lock, suppress(BrokenPipeError):
            request = json.dumps({"id": request_id, "op": op, **arguments})
            print(request, file=self.process.stdin, flush=True)
        return future

    def kill(self):
        """End the process with SIGKILL, as a crash would."""
        self.process.kill()
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        self.process.wait(10)

    def _exit_error(self):
        errors = self._log.read_text(errors="replace")[-500:]
        return NetError(f"the Net driver has exited: {errors}")

    def _read_replies(self):
        with self.process.stdout as replies:
            for line in replies:
                if not line.endswith("\n"):  # The process was killed in the middle of this line.
                    break
                reply = json.loads(line)
                with self._pending_lock:
                    future = self._pending.pop(reply["id"])
                if error := reply.get("error"):
                    future.set_exception(NetError(error["message"], error["schematic"]))
                else:
                    future.set_result(reply["result"])
        with self._pending_lock:
            self._exited = True
        for future in self._pending.values():
            future.set_exception(self._exit_error())
