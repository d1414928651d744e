"""`doctor`, on real directories and daemons."""

import os
import shlex
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest

from tallynode.journal import lock
from tallynode.node.cli.commands.doctor import clock, files
from tests.support.daemon import eventually, service


def findings(node, exits):
    report = node.json("doctor", exits=exits)
    assert report["ok"] == (exits == 0)
    assert all(finding["fix"] for finding in report["findings"] if finding["level"] != "ok")
    return report["findings"]


def levels(node, exits):
    return {finding["check"]: finding["level"] for finding in findings(node, exits)}


def test_a_stopped_node_is_checked_without_opening_its_journal(daemons):
    node = daemons("node", [service("echo")])
    node.write_config()
    journal = node.directory / "journal.db"
    journal.write_bytes(b"anything that opened this would refuse it")
    before = sorted(node.directory.iterdir())
    found = levels(node, 0)
    assert [found[check] for check in ("journal", "executors", "port")] == ["ok"] * 3
    assert (found["daemon"], sorted(node.directory.iterdir())) == ("warning", before)


def test_the_fixes_for_modes_work(daemons):
    node = daemons("my node", [service("echo", command=["./run"])])
    node.write_config()
    (node.directory / "run").write_text("#!/bin/sh\n")
    (node.directory / "wallet.key").touch()
    modes = {".": 0o777, "mesh.psk": 0o640, "wallet.key": 0o644, "journal.db": 0o604, "run": 0o777}
    for name, mode in modes.items():
        (node.directory / name).chmod(mode)
    problems = [finding for finding in findings(node, 1) if finding["level"] == "problem"]
    assert [finding["check"] for finding in problems] == ["modes"] * 4 + ["executors"]
    for finding in problems:
        subprocess.run(shlex.split(finding["fix"].removeprefix("Run:")), check=True)
    assert levels(node, 0)["modes"] == "ok"


def test_one_problem_hides_no_other(daemons):
    node = daemons("node", [service("echo", command=["./missing"])])
    node.write_config()
    (node.directory / "journal.db").unlink()
    done = node.cli("doctor")
    problems = [line.split()[1] for line in done.stdout.splitlines() if line.startswith(b"PROBLEM")]
    assert (done.returncode, problems) == (1, [b"journal", b"config"])


def test_a_taken_port_and_a_clock_that_went_back(daemons):
    node = daemons("node")
    os.utime(node.directory / "journal.db", (0, time.time() + 3600))
    with socket.socket(type=socket.SOCK_DGRAM) as occupant:
        occupant.bind(("127.0.0.1", 0))
        node.node["listen"] = f"127.0.0.1:{occupant.getsockname()[1]}"
        node.write_config()
        found = levels(node, 1)
    assert (found["port"], found["clock"]) == ("problem", "problem")


def test_links_and_a_config_that_was_not_reloaded(daemons):
    node, up, down = daemons("node"), daemons("up").start(), daemons("down")
    node.peers = [up.as_peer(), down.as_peer(), {"name": "caller", "node_id": "7"}]
    node.start()
    eventually(lambda: levels(node, 1)["peer up"] == "ok")
    found = levels(node, 1)
    assert (found["peer down"], found["peer caller"]) == ("problem", "warning")
    assert found["daemon"] == "ok"
    del node.peers[1]
    node.write_config()
    assert any((finding["fix"] or "").endswith(" reload") for finding in findings(node, 0))
    (node.directory / "admin.sock").unlink()
    assert levels(node, 1)["daemon"] == "problem"


def test_a_network_file_system(tmp_path, monkeypatch):
    device, mounts = tmp_path.stat().st_dev, tmp_path / "mountinfo"
    mounts.write_text(f"1 0 {os.major(device)}:{os.minor(device)} / / rw - nfs4 host:/ rw\n")
    monkeypatch.setattr(lock, "MOUNTS", mounts)
    [found] = files.check_disk(tmp_path)
    assert (found.level, "nfs4" in found.detail, "local" in found.fix) == ("problem", True, True)


@pytest.mark.parametrize(("mib", "level"), [(15, "problem"), (16, "warning"), (1024, "ok")])
def test_free_space(tmp_path, monkeypatch, mib, level):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_bavail=mib, f_frsize=1 << 20))
    assert [finding.level for finding in files.check_disk(tmp_path)] == [level]


@pytest.mark.parametrize(("kernel", "level"), [(True, "ok"), (None, "ok"), (False, "warning")])
def test_synchronisation(tmp_path, monkeypatch, kernel, level):
    monkeypatch.setattr(clock, "is_synchronised", lambda: kernel)
    assert [finding.level for finding in clock.check_clock(tmp_path / "journal.db")] == [level]
