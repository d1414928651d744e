"""The real process: what it tells systemd, its credentials, and how it stops and reloads."""

import os
import resource
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress

import pytest

from tests.support.daemon import COMMAND, eventually, service
from tests.support.external import program

# Runs until the file that its prompt names exists.
GATED = [
    "sh",
    "-c",
    'read gate; : > "marks/$gate.on"; until [ -e "$gate" ]; do sleep 0.05; done; echo ok',
]
FEED = "WATCHDOG=1"


class Manager:
    """Stands in for systemd's notify socket."""

    def __init__(self, sock):
        self.lines = []
        self.on_ready = lambda: None
        self._sock = sock
        address = "@" + sock.getsockname()[1:].decode()
        self.wrapper = ["env", f"NOTIFY_SOCKET={address}", "WATCHDOG_USEC=200000"]

    def listen(self):
        while message := self._sock.recv(4096):
            if message.startswith(b"READY=1"):
                self.on_ready()
            self.lines += message.decode().split("\n")

    def states(self):
        return [line for line in self.lines if line in ("READY=1", "RELOADING=1", "STOPPING=1")]

    def is_fed(self, seconds):
        before = self.lines.count(FEED)
        with suppress(AssertionError):
            return eventually(lambda: self.lines.count(FEED) > before + 1, seconds)
        return False


@pytest.fixture
def manager():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind("")
        manager = Manager(sock)
        thread = threading.Thread(target=manager.listen)
        thread.start()
        yield manager
        sock.shutdown(socket.SHUT_RD)
        thread.join()


@pytest.fixture
def pair(daemons):
    seller = daemons("seller", [service("gated", 100, command=GATED), service("echo", 100)])
    buyer = daemons("buyer")
    buyer.peers.append(seller.as_peer())
    return seller, buyer


def begin(seller, buyer, gate):
    buyer.json("buy", "seller", "gated", gate, "--task-id", gate, "--no-wait")
    eventually((seller.marks / f"{gate}.on").exists)


def test_what_systemd_is_told_from_start_to_stop(daemons, manager):
    node, reachable = daemons("node"), []

    def connect():
        with socket.socket(socket.AF_UNIX) as sock:
            reachable.append(sock.connect_ex(str(node.directory / "admin.sock")) == 0)

    manager.on_ready = connect
    node.start(manager.wrapper)
    assert manager.is_fed(30)
    before_ready = manager.lines[: manager.lines.index("READY=1")]
    assert {line.partition("=")[0] for line in before_ready} == {"STATUS", "EXTEND_TIMEOUT_USEC"}
    assert "STATUS=Ready: 0 task(s) running, 0 peer(s) connected" in manager.lines
    assert reachable == [True]

    node.reload()
    node.config.write_text("[broken")
    node.process.send_signal(signal.SIGHUP)
    eventually(lambda: "the old config stays" in node.log())
    assert node.stop() == 0
    eventually(lambda: "STOPPING=1" in manager.lines)
    assert manager.states() == ["READY=1", *["RELOADING=1", "READY=1"] * 2, "STOPPING=1"]
    assert sum(line.startswith("MONOTONIC_USEC=") for line in manager.lines) == 2


def test_a_node_that_cannot_bind_is_never_ready(daemons, manager):
    node = daemons("node")
    (node.directory / "admin.sock").touch()
    with pytest.raises(AssertionError, match="not a socket"):
        node.start(manager.wrapper)
    assert manager.lines
    assert manager.states() == []


def test_a_full_disk_feeds_the_watchdog_and_a_hung_sync_does_not(pair, manager):
    strace = program("strace")
    seller, buyer = pair
    seller.start(manager.wrapper)
    buyer.start()
    pid, unlimited = seller.process.pid, resource.RLIM_INFINITY
    prepare = ("order", "prepare", "seller", "echo", "x")

    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, unlimited))
    assert buyer.cli(*prepare).returncode == 1
    eventually(lambda: any("refused a write" in line for line in manager.lines))
    assert manager.is_fed(30)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    buyer.json(*prepare)

    hang = ("-e", "trace=fsync,fdatasync", "-e", "inject=fsync,fdatasync:delay_enter=200s")
    with subprocess.Popen([strace, "-f", *hang, "-p", str(pid)], stderr=subprocess.PIPE) as tracer:
        try:
            if b"attached" not in tracer.stderr.readline():
                pytest.skip("needs the right to trace a process")
            asking = threading.Thread(target=buyer.cli, args=prepare)
            asking.start()
            eventually(lambda: b"sync(" in tracer.stderr.read1())
            eventually(lambda: not manager.is_fed(1))
            seller.json("status")  # The loop is alive.
            assert not manager.is_fed(0.5)
        finally:
            tracer.kill()
    asking.join()
    assert manager.is_fed(30)


def test_keys_from_credentials(daemons, tmp_path, monkeypatch):
    node, credentials = daemons("node"), tmp_path / "credentials"
    credentials.mkdir()
    for name in ("identity.key", "mesh.psk"):
        (node.directory / name).rename(credentials / name)
    node.start(["env", f"CREDENTIALS_DIRECTORY={credentials}"])
    node.reload()
    assert node.json("status")["node_id"] == str(node.node_id)
    assert "systemd credential" in node.json("check", exits=78)["detail"]
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(credentials))
    assert node.json("id")["node_id"] == str(node.node_id)
    (node.directory / "identity.key").write_text("11" * 32)
    assert "differs from the credential" in node.json("reload", exits=78)["detail"]


def test_stop_admits_nothing_lets_tasks_finish_and_a_second_signal_hurries(pair, manager):
    seller, buyer = pair
    seller.start(manager.wrapper)
    buyer.start()
    begin(seller, buyer, "quick")
    begin(seller, buyer, "slow")
    seller.process.terminate()
    eventually(lambda: "waiting for 2 running task(s): 'quick' of" in seller.log())
    # systemd is asked for more time again and again, so that its timeout never cuts the stop short.
    eventually(lambda: manager.lines.count("EXTEND_TIMEOUT_USEC=90000000") > 2)
    assert "STATUS=Stopping: 2 task(s) running, 1 peer(s) connected" in manager.lines
    assert buyer.cli("order", "prepare", "seller", "echo", "x", "--task-id", "new").returncode == 1
    (seller.directory / "quick").touch()
    eventually(lambda: seller.task("quick")["state"] == "completed")
    assert seller.process.poll() is None

    deadline = time.monotonic() + 60
    while seller.process.poll() is None:  # However many follow, the exit is clean.
        assert time.monotonic() < deadline
        seller.process.terminate()
        time.sleep(0.002)
    assert seller.process.returncode == 0
    assert buyer.json("order", "show", "seller", "slow")["state"] == "refunded"
    seller.start()
    assert (seller.task("slow")["state"], seller.task("new")) == ("interrupted", None)


def test_stop_waits_no_longer_than_configured(pair):
    seller, buyer = pair
    seller.node["stop_timeout_secs"] = 1
    seller.start()
    buyer.start()
    begin(seller, buyer, "slow")
    assert seller.stop() == 0
    seller.start()
    assert (seller.task("slow")["payment"], seller.json("unresolved")["tasks"]) == ("refunded", [])


def test_a_stop_that_cannot_record_a_result_fails_and_the_task_ends_refunded(pair):
    seller, buyer = pair
    seller.services[0]["refund_unresolved_after_secs"] = 1
    # The limit on file sizes below must not keep the log from being written.
    seller.start(["bash", "-c", 'exec "$@" 2> >(cat >&2)', "bash"])
    buyer.start()
    begin(seller, buyer, "unsaved")
    resource.prlimit(seller.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    (seller.directory / "unsaved").touch()
    eventually(lambda: seller.json("status")["journal_error"])
    seller.process.terminate()
    eventually(lambda: "stopping;" in seller.log())
    seller.process.terminate()
    assert seller.process.wait(60) == 1
    eventually(lambda: "tallynode task refund --unresolved" in seller.log())
    assert f"task 'unsaved' of {buyer.node_id}: its outcome could not be recorded" in seller.log()
    seller.start()
    eventually(lambda: buyer.json("order", "show", "seller", "unsaved")["state"] == "refunded")


def test_reload_changes_everything_and_drops_nothing(pair, daemons):
    seller, buyer = pair
    other = daemons("other", [service("echo", command=COMMAND)])
    for node in (seller, buyer, other):
        node.start()
    begin(seller, buyer, "held")
    buyer.json("buy", "seller", "echo", "sleep:600", "--task-id", "napping", "--no-wait")
    sessions = seller.json("status")["counters"]["sessions"]
    seller.services = [service("dear", 6000, command=COMMAND), service("echo", 7)]
    seller.write_config()
    seller.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in seller.log())
    offers = {offer["service_id"]: offer["amount"] for offer in buyer.json("describe", "seller")}
    assert offers == {"dear": "6000", "echo": "7"}

    buyer.spend[0]["max_per_task"] = "6000"
    buyer.peers.append(other.as_peer())
    buyer.write_config()
    with buyer.config.open("a") as file:
        file.write("misspelt = 1\n")
    assert "misspelt" in buyer.json("reload", exits=78)["detail"]
    assert buyer.cli("buy", "seller", "dear", "x").returncode == 1
    assert buyer.cli("describe", "other").returncode == 1
    buyer.reload()
    assert buyer.json("buy", "seller", "dear", "x")["state"] == "completed"
    assert buyer.json("buy", "other", "echo", "x")["state"] == "completed"

    (seller.directory / "held").touch()
    assert buyer.json("buy", "seller", "gated", "held", "--task-id", "held")["result_ref"] == "ok"
    assert seller.task("napping")["state"] == "running"
    assert seller.json("status")["counters"]["sessions"] == sessions


def test_root_works_on_a_node_as_its_owner(daemons):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    node = daemons("node")
    for path in (node.directory, *node.directory.iterdir()):
        os.chown(path, 12345, 12345)
    node.json("backup", node.directory / "copy.db")
    node.json("restore", node.directory / "copy.db")
    assert {path.stat().st_uid for path in node.directory.iterdir()} == {12345}


def test_a_limit_on_file_locks_is_explained_without_a_traceback(daemons):
    node = daemons("node")
    node.write_config()
    limited = [program("bash"), "-c", 'ulimit -x 100 && exec "$@"', "bash"]
    command = [*limited, node.program, "--config", node.config, "run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1 and "`ulimit -Hx`" in done.stderr
    assert "Traceback" not in done.stderr
