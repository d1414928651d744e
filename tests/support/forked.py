"""Starts daemons and commands by forking a process that has already done their imports.

Imports take most of the CPU time of a command or of a short-lived daemon. A forked `tallynode` is a
process of its own, which runs the real entry point with its own arguments, streams, directory and
environment.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

_SERVER = Path(__file__).with_name("fork_server.py")
# A server imports only what most of its processes need. Each process imports the rest by itself,
# so a module that cannot be imported on its own still fails.
_EVERY_COMMAND = ("tallynode.node.cli.main", "tallynode.node.cli.program")
COMMAND_MODULES = (*_EVERY_COMMAND, "tallynode.client.connection", "tallynode.client.purchases")
DAEMON_MODULES = (*_EVERY_COMMAND, "tallynode.node.cli.commands.run", "tallynode.node.process")


class ForkedProcess:
    """Has the methods of `subprocess.Popen` that signal a process and wait for its end."""

    def __init__(self, args, reports):
        self.args, self.returncode = args, None
        self._reports, self._reading = reports, threading.Lock()
        self.pid = self._read_report()

    def _read_report(self):
        line = self._reports.readline()
        assert line, "the fork server has ended"
        return int(line)

    def _has_report(self, seconds):
        poller = select.poll()
        poller.register(self._reports)
        return bool(poller.poll(seconds * 1000))

    def poll(self):
        with self._reading:
            if self.returncode is None and self._has_report(0):
                self.returncode = self._read_report()
        return self.returncode

    def wait(self, timeout):
        if self.poll() is None:
            self._has_report(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._reports.close()


class ForkServer:
    """The client of one `fork_server.py`, which is started when it is first needed."""

    def __init__(self, modules):
        self._modules = modules
        self._process, self._starting = None, threading.Lock()
        self._environment = dict(os.environ)  # A test may have changed it by the first request.

    def _start_server(self):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-P", _SERVER, str(theirs.fileno()), *self._modules]
        # Python sets up `sys.stdout` and the others only once, so here too they must be pipes.
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with theirs:
            self._process = subprocess.Popen(
                command, cwd="/", env=self._environment, pass_fds=[theirs.fileno()], **pipes
            )

    def start(self, command, stdin, stdout, stderr):
        """Start a `tallynode` command line with these descriptors as its standard streams."""
        with self._starting:
            if self._process is None:
                self._start_server()
        argv = [os.fsdecode(word) for word in command]
        request = {"argv": argv, "directory": os.getcwd(), "environment": dict(os.environ)}
        reports, theirs = _pipe()
        try:
            with theirs:
                descriptors = [stdin, stdout, stderr, theirs.fileno()]
                socket.send_fds(self._requests, [json.dumps(request).encode()], descriptors)
            return ForkedProcess(argv, reports)
        except (AssertionError, ConnectionError):
            self._process.wait(30)
            raise AssertionError(f"the fork server ended: {self._process.stderr.read()}") from None

    def run(self, command, stdin, timeout):
        """Do what `subprocess.run` does with `input`, `capture_output` and `timeout`."""
        with ExitStack() as stack:
            (their_input, feed), (output, their_output), (errors, their_errors) = (
                map(stack.enter_context, _pipe()) for _ in range(3)
            )
            theirs = their_input, their_output, their_errors
            process = self.start(command, *(pipe.fileno() for pipe in theirs))
            for pipe in theirs:
                pipe.close()
            threads = stack.enter_context(ThreadPoolExecutor(3))
            stack.callback(process.kill)
            threads.submit(_write_and_close, feed, stdin)
            printed = [threads.submit(pipe.readall) for pipe in (output, errors)]
            process.wait(timeout)
        return subprocess.CompletedProcess(
            command, process.returncode, *(each.result() for each in printed)
        )

    def close(self):
        if self._process is not None:
            self._requests.close()
            self._process.communicate(timeout=30)


def _pipe():
    reading, writing = os.pipe()
    return open(reading, "rb", buffering=0), open(writing, "wb", buffering=0)


def _write_and_close(pipe, data):
    with pipe, suppress(BrokenPipeError):
        left = memoryview(data or b"")
        while left:
            left = left[pipe.write(left) :]
