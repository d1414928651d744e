"""Real daemons whose workers load slowly, cannot start or are replaced by a reload."""

import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tallynode.node.executors.sandbox.support import why_unsupported
from tallynode.wire.admin.status import METRICS
from tests.support.daemon import eventually, service
from tests.support.external import program
from tests.support.netnode import admin, get, post

AGENT = """
import os, time
import words

def answer(prompt):
    while prompt != "now" and not os.path.exists(prompt):
        time.sleep(0.02)
    return f"%s {words.WORD} {os.getpid()}"
"""
POOLS = """
import multiprocessing

def answer(prompt):
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            yield pool.apply(str, (method[0],))
"""
SLOW = """
import json, os, sys, time
while not os.path.exists("loaded"):
    time.sleep(0.02)
for job in map(json.loads, sys.stdin):
    print(json.dumps({"id": job["id"], "result": "served"}), flush=True)
"""


def connect(seller, buyer):
    buyer.peers.append(seller.as_peer())
    buyer.start()

    def buy(name, task_id, prompt="now", **options):
        fields = {"peer": "seller", "service": name, "prompt": prompt, "task_id": task_id}
        return post(buyer, "/v1/buy", **fields, **options)

    return buy


def metrics(daemon):
    with admin(daemon) as client:
        return client.call(METRICS).decode()


def test_only_a_ready_service_sells_and_a_reload_deploys(daemons):
    seller = daemons("seller")
    home = seller.directory
    (home / "agent.py").write_text(AGENT % "v1")
    (home / "words.py").write_text("WORD = 'a'")
    (home / "pools.py").write_text(POOLS)
    (home / "slow.py").write_text(SLOW)
    (home / "broken.py").write_text("import time; time.sleep(0.5); import no_such_module")
    # Only services without a sandbox share their processes.
    function = service("agent", 25, function="agent.py:answer", sandbox=False)
    del function["worker"]
    seller.services = [
        function,
        function | {"id": "twin", "revision": "r2"},
        function | {"id": "pools", "function": "pools.py:answer", "sandbox": not why_unsupported()},
        service("slow", 25, worker=[sys.executable, "slow.py"], timeout_secs=1),
        service("broken", 25, worker=[sys.executable, "broken.py"]),
    ]
    buy = connect(seller.start(), daemons("buyer"))

    def states():
        return {row["service_id"]: row["state"] for row in get(seller, "/v1/status")["services"]}

    expected = {"agent": "ready", "twin": "ready", "slow": "loading", "broken": "failing"}
    eventually(lambda: states() == expected | {"pools": "ready"})
    buy("slow", "early", wait=False)
    assert "is unavailable now" in str(buy("broken", "refused"))
    cause = "No module named 'no_such_module'"
    assert cause in seller.cli("status").stdout.decode()
    doctor = seller.cli("doctor")
    assert (doctor.returncode, cause in doctor.stdout.decode()) == (1, True)
    assert cause in metrics(seller)
    assert 'tallynode_service_state{service="slow",state="loading"} 1' in metrics(seller)
    assert seller.json("task", "list") == []
    (home / "loaded").touch()
    assert buy("slow", "early")["result_ref"] == "served"

    assert buy("pools", "pools")["result_ref"] == "fsf"

    first = buy("agent", "first")["result_ref"]
    seller.reload()
    assert buy("twin", "unchanged")["result_ref"] == first
    buy("agent", "running", "open", wait=False)
    eventually(lambda: get(seller, "/v1/status")["running"])
    (home / "agent.py").write_text(AGENT % "v2")
    seller.reload()
    assert buy("agent", "edited")["result_ref"].startswith("v2 a")
    # The twin's processes have this revision already, but they have loaded the old module.
    (home / "words.py").write_text("WORD = 'b'")
    function["revision"] = "r2"
    seller.reload()
    assert buy("agent", "revised")["result_ref"].startswith("v2 b")
    (home / "open").touch()
    assert buy("agent", "running", "open")["result_ref"] == first
    eventually(lambda: not Path("/proc", first.split()[-1]).exists())


def test_a_daemon_whose_log_is_not_read_sells_and_stops(daemons):
    seller = daemons("seller")
    seller.services = [service("echo")]
    seller.write_config()
    reading, writing = os.pipe()
    with open(reading, "rb"), open(writing, "wb", buffering=0) as log:
        log.write(bytes(fcntl.fcntl(writing, fcntl.F_GETPIPE_SZ)))
        command = [seller.program, "--config", seller.config, "run"]
        seller.process = subprocess.Popen(command, stderr=log)
        eventually((seller.directory / "admin.sock").exists)
        assert connect(seller, daemons("buyer"))("echo", "t")["result_ref"] == "now"
        assert 'tallynode_log_lines_dropped_total{cause="blocked"} 0' in metrics(seller)
        assert seller.stop() == 0


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def test_as_process_one_the_daemon_leaves_no_zombies(daemons):
    container = [program("unshare"), "-Urpf", "--mount-proc", "--kill-child"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs a kernel that lets this user make a PID namespace")
    seller = daemons("seller")
    seller.services = [service("orphan", command=["sh", "-c", "sleep 300 >&- & exit 3"])]
    buy = connect(seller.start(container), daemons("buyer"))
    assert [buy("orphan", f"t{n}")["error"] for n in range(5)] == ["exit status 3"] * 5
    (init,) = children(seller.process.pid)
    eventually(lambda: len(children(init)) == 1)
    os.kill(init, signal.SIGTERM)
    assert seller.process.wait(60) == 0
