"""Programs that a test runs beside its daemons, and the workers that a daemon runs."""

import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import eventually


def free_tcp_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def running(argv, directory, port=None, **options):
    """Run a server, with its output in `servers.log`, and wait until it listens on `port`."""
    log = directory / "servers.log"
    with log.open("ab") as out:
        process = subprocess.Popen(
            list(map(str, argv)), cwd=directory, stdout=out, stderr=out, **options
        )

    def is_up():
        assert process.poll() is None, log.read_text()
        return port is None or is_listening(port)

    try:
        eventually(is_up, 90)
        yield process
    finally:
        process.kill()
        process.wait()


def kill_workers(daemon, word):
    """Kill those of the daemon's own children that have `word` in their command line."""
    pid = daemon.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    chosen = [child for child in children if word in Path(f"/proc/{child}/cmdline").read_text()]
    assert chosen
    for child in chosen:
        os.kill(int(child), signal.SIGKILL)
