"""Real daemons are killed while an artifact goes to the provider, and while its result returns."""

import signal
import subprocess
import time

import pytest

from tallynode.node.artifacts.store import SYNC_EVERY_BYTES
from tests.node.admin.curl import Api
from tests.support.daemon import TALLYNODE
from tests.support.large_files import MIB, echo_service, make_file, memory_mib, ref_of_file

MAX_GROWTH_MIB = 50


def stored_bytes(daemon):
    return sum(path.stat().st_size for path in daemon.directory.glob("artifacts/store/*"))


def moved(seller, direction):
    return Api(seller).metrics()[f'artifact_bytes_total{{direction="{direction}"}}']


@pytest.mark.parametrize(
    "mebibytes", [56, pytest.param(1024, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_an_artifact_survives_a_kill_of_either_side(daemons, tmp_path, mebibytes):
    # The buyer's daemon fetches a result as soon as its task ends, so the task waits for the test.
    held = echo_service(25)
    wait_for_test = 'until [ -e marks/go ]; do sleep 0.05; done; exec "$@"'
    held["command"] = ["/bin/sh", "-c", wait_for_test, "sh", *held["command"]]
    seller, buyer = daemons("seller", [held]), daemons("buyer")
    buyer.peers = [seller.as_peer()]
    size, idle, growth = mebibytes * MIB, {}, []
    _, result = make_file(tmp_path / "input", mebibytes)
    buy = ["buy", "seller", "echo", "", "--task-id", "t", "--attach", tmp_path / "input"]

    def start(daemon):
        daemon.may_fork = False  # A forked process grows as it first reads its libraries.
        idle[daemon] = memory_mib(daemon.start().process.pid, "VmRSS")

    def note_growth(daemon):
        growth.append(memory_mib(daemon.process.pid, "VmHWM") - idle[daemon])

    def kill_at(victim, thirds, progress, command):
        """The victim runs in short steps, so that a slow test cannot miss the moment."""
        victim.process.send_signal(signal.SIGSTOP)
        while progress() < size * thirds / 3:
            assert command.poll() is None, command.communicate()
            victim.process.send_signal(signal.SIGCONT)
            time.sleep(0.04)
            victim.process.send_signal(signal.SIGSTOP)
        assert progress() < size
        note_growth(victim)
        victim.kill()

    def with_two_kills(arguments, progress, direction):
        argv = [TALLYNODE, "--config", buyer.config, *arguments]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as command:
            try:
                kill_at(seller, 1, progress, command)
                buyer.process.send_signal(signal.SIGSTOP)
                start(seller)
                kill_at(buyer, 2, progress, command)  # The command has outlived the first kill.
                assert command.wait(60) == 69
            finally:
                command.kill()
        assert len(Api(seller).get("/v1/tasks")["items"]) == (direction == "sent")
        before = moved(seller, direction)
        start(buyer)
        answer = buyer.json(*arguments, timeout=900)
        assert 0 < moved(seller, direction) - before <= size / 3 + SYNC_EVERY_BYTES + 2 * MIB
        return answer

    start(seller)
    start(buyer)
    with_two_kills([*buy, "--no-wait"], lambda: stored_bytes(seller), "received")
    (seller.marks / "go").touch()
    fetch = [*buy, "--output", tmp_path / "output"]
    answer = with_two_kills(fetch, lambda: stored_bytes(buyer) - size, "sent")

    assert answer["result_ref"] == ref_of_file(tmp_path / "output") == result
    assert (seller.marks / "ran").read_text() == "ran\n"
    assert [task["payment"] for task in Api(seller).get("/v1/tasks")["items"]] == ["settled"]
    for daemon in (seller, buyer):
        note_growth(daemon)
        assert Api(daemon).post("/v1/verify")["ok"]
    print(f"resident memory grew by {[round(mebibytes) for mebibytes in growth]} MiB")
    assert max(growth) < MAX_GROWTH_MIB
