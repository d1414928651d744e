import os
import pty
import select
import signal
import subprocess
import termios
import time
from types import SimpleNamespace

import pytest

from tests.support.daemon import TALLYNODE, Daemon, service
from tests.support.open_orders import cancel_open_orders


@pytest.fixture(scope="session")
def shared_nodes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nodes")
    services = [service("echo", 25), service("free"), service("narrow", max_in_flight=1)]
    seller, buyer = Daemon(directory / "seller", services), Daemon(directory / "buyer")
    buyer.peers = [seller.as_peer()]
    try:
        yield SimpleNamespace(seller=seller.start(), buyer=buyer.start())
    finally:
        seller.close()
        buyer.close()
    assert "Traceback" not in seller.log() + buyer.log()


@pytest.fixture
def nodes(shared_nodes):
    """A seller and a buyer that tests share, so each uses task ids and prompts of its own.

    Whatever a test leaves under way is cancelled, so the next test finds every slot free.
    """
    yield shared_nodes
    cancel_open_orders(shared_nodes.buyer, shared_nodes.seller)


@pytest.fixture
def spawn():
    """Starts a command of a node, with Ctrl-C working even where the test run ignores it."""
    started = []

    def start(node, *arguments, **streams):
        process = subprocess.Popen(
            [TALLYNODE, "--config", node.config, *arguments],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


class Screen:
    def __init__(self):
        self.keyboard, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (24, 80))
        self.text = ""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def wait_for(self, words, seconds=60):
        deadline = time.monotonic() + seconds
        while words not in self.text:
            left = deadline - time.monotonic()
            has_more = left > 0 and select.select([self.keyboard], [], [], left)[0]
            assert has_more, f"{words!r} did not appear in {seconds} s. The text is:\n{self.text!r}"
            self.text += os.read(self.keyboard, 1 << 16).decode()

    def lines(self):
        """What a person is left looking at, once carriage returns have done their work."""
        lines = []
        for written in self.text.split("\n"):
            line = ""
            for part in written.split("\r"):
                line = part + line[len(part) :]
            lines.append(line.rstrip())
        return lines


@pytest.fixture
def screen():
    terminal = Screen()
    yield terminal
    os.close(terminal.keyboard)
    os.close(terminal.device)
