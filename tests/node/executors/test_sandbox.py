"""The invariant Confined under `tallynode run`. tests/systemd checks it under the units."""

import json
import os
import shutil
import socket
import stat
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tallynode.node.executors.sandbox import landlock
from tallynode.node.gateway.token import load_token
from tests.support import confinement
from tests.support.confinement import CURIOUS, attempts
from tests.support.daemon import Daemon, eventually, service
from tests.support.external import require_sandbox

OLD_KERNEL = [sys.executable, CURIOUS.with_name("old_kernel.py")]
COMMAND = [sys.executable, "-IS", str(CURIOUS)]


@pytest.fixture(scope="module")
def buyer(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("sandbox") / "buyer")
    yield daemon.start()
    daemon.close()


def buying_from(seller, buyer):
    buyer.peers = [seller.as_peer()]
    buyer.reload()

    def buy(name, prompt, *options):
        done = buyer.cli("buy", seller.name, name, prompt, *options)
        return (done.stdout if done.returncode == 0 else done.stderr).decode()

    return buy


def expect(buy, name, expected):
    assert attempts(buy, name, list(expected)) == expected


@pytest.mark.parametrize("abi", [None, 1, 2, 6])
def test_every_kind_of_program_is_confined(daemons, buyer, tmp_path, abi):
    require_sandbox(abi)
    seller, outside, shared = daemons("seller"), tmp_path / "outside", tmp_path / "shared"
    seller.services = confinement.services(sys.executable, outside, shared)
    script = confinement.files_script(seller.directory, outside, shared)
    subprocess.run(["sh", "-ec", script], check=True)
    seller.json("backup", seller.directory / "copy")
    shutil.copy(seller.directory / "copy", seller.directory / "models/copy")
    seller.start(wrapper=[*OLD_KERNEL, str(abi)] if abi else ())
    buy = buying_from(seller, buyer)
    confinement.check(buy, seller.process.pid, sys.prefix, outside, shared)


def test_the_usual_layouts_work_and_later_files_stay_private(daemons, buyer, tmp_path):
    require_sandbox()
    project = tmp_path / "project"
    seller = daemons("project/node")
    node = seller.directory
    for directory in (project / "out", node / "own", node / "later", node / "data"):
        directory.mkdir()
    for file in (project / "README", project / "api-token", node / "data/old"):
        file.write_text("x")
    os.link(node / "identity.key", node / "innocent")
    (node / "mesh.psk").rename(project / "out/mesh")
    (node / "mesh.psk").symlink_to(project / "out/mesh")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", node / ".venv"], check=True)
    (packages,) = node.glob(".venv/lib/*/site-packages")
    (packages / "installed.py").touch()
    seller.services = [
        service("command", command=COMMAND),
        service("worker", worker=[".venv/bin/python", str(CURIOUS), "worker"]),
        service("project", command=COMMAND, directory=".."),
        service("../own", command=COMMAND, directory="own", writable=["own/../own"]),
        service("unconfined", command=COMMAND, sandbox=False),
    ]
    buy = buying_from(seller.start(), buyer)
    expect(buy, "worker", {"import installed": "ok", "read ../api-token": "ok"})
    expect(buy, "../own", {"manage .": "ok", "manage $HOME": "ok", "write ../new": "EACCES"})
    denied = ["read node/identity.key", "read node/innocent", "read out/mesh", "rename node"]
    denied += ["write node/new", "write node/data/old", "write node/own/new"]
    expect(buy, "project", {"write README": "ok"} | dict.fromkeys(denied, "EACCES"))
    expect(buy, "unconfined", dict.fromkeys(["read identity.key", "admin admin.sock"], "ok"))

    seller.json("backup", node / "copy")
    shutil.copy(node / "copy", node / "later/copy")
    assert seller.json("backup", node / "data/copy", exits=1)["code"] == "readable_by_tasks"
    for name in ("new.key", "new.py", "data/new"):
        (node / name).write_text("x")
    later = dict.fromkeys(["read copy", "read later/copy", "read new.key"], "EACCES")
    expect(buy, "worker", later | {"read data/new": "ok"})
    expect(buy, "command", later | {"read data/new": "ok", "read new.py": "ok"})

    seller.services.append(service("keeper", secrets={"token": "../api-token"}))
    seller.services[1]["writable"] = ["data"]
    seller.reload()
    expect(buy, "worker", {"read ../api-token": "EACCES", "read new.py": "ok", "manage data": "ok"})
    expect(buy, "command", {"read data/old": "EACCES"})
    findings = json.loads(seller.cli("doctor", "--json").stdout)["findings"]
    levels = [finding["level"] for finding in findings if finding["check"] == "sandbox"]
    assert levels == ["warning", "ok"]


def test_tokens_and_copies_of_secrets_are_hidden_from_a_trial(daemons, tmp_path, monkeypatch):
    require_sandbox()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    seller = daemons("seller", [service("curious", command=COMMAND, env_file="vars")])
    node = seller.directory
    secrets = ["vars", "vars~", ".vars.swp", "old/mesh.roster", "old/journal.db-wal"]
    secrets += ["old/mesh.psk.rotated", "../tallynode-1f-abcd_123/0/of-the-daemon"]
    for name in (*secrets, "vars.py", "old/notes"):
        (node / name).parent.mkdir(parents=True, exist_ok=True)
        (node / name).write_text("A=1")
    tokens = ["alice.token", "../bob.token"]
    for name in tokens * 2:
        load_token(node, node / name)
    seller.write_config()

    def tried(name, prompt):
        return seller.json("try", name, prompt)["result"]

    hidden = {f"read {name}": "EACCES" for name in (*secrets, *tokens)}
    others = ["read vars.py", "read old/notes", "write $TMPDIR/notes", "open-up identity.key"]
    expect(tried, "curious", hidden | dict.fromkeys(others, "ok"))
    assert stat.S_IMODE((node / "identity.key").stat().st_mode) == 0o600


def test_modes_are_restored_and_temporary_files_are_removed(daemons, buyer):
    require_sandbox()
    seller = daemons("seller", [service("curious", command=COMMAND)])
    seller.services.append(service("where", command=["sh", "-c", "touch ~/kept; echo $TMPDIR"]))
    buy = buying_from(seller.start(), buyer)
    paths = [seller.directory / name for name in ("identity.key", "journal.db", ".")]

    def modes():
        return [stat.S_IMODE(path.stat().st_mode) for path in paths]

    before = modes()
    buy("curious", "open-up identity.key\nlock-up journal.db\nopen-up .")
    eventually(lambda: seller.log().count("again") == 3)
    assert modes() == before

    first = Path(buy("where", "").strip())
    seller.kill()
    assert first.is_dir()
    second = Path(buying_from(seller.start(), buyer)("where", "").strip())
    assert second.is_dir() and not first.exists()
    seller.stop()
    assert not second.exists() and (seller.directory / "homes/where/kept").exists()


def test_a_task_has_its_own_files_and_a_denial_names_the_key(daemons, buyer, tmp_path):
    require_sandbox()
    hold = 'echo "$TALLYNODE_ATTACHMENT_1" > marks/path; until [ -e go ]; do sleep 0.05; done'
    seller = daemons("seller", [service("curious", command=COMMAND)])
    seller.services += [
        service("holder", command=["sh", "-c", hold]),
        service("denied", command=["sh", "-c", "echo x > out.txt"]),
        service("picky", command=["true"], preflight=["sh", "-c", "echo x > out.txt"]),
    ]
    (given := tmp_path / "given").write_text("x")
    buy = buying_from(seller.start(), buyer)
    buy("holder", "", "--attach", given, "--no-wait")
    path = seller.marks / "path"
    foreign = eventually(lambda: path.exists() and path.read_text().strip())
    own = "$TALLYNODE_ATTACHMENT_1"
    expected = {f"read {own}": "ok", f"write {own}": "EACCES", f"read {foreign}": "EACCES"}
    expect(lambda *task: buy(*task, "--attach", given), "curious", expected)
    (seller.directory / "go").touch()

    assert "writable" not in buy("denied", "", "--task-id", "denied")
    assert "`writable`" in seller.cli("task", "show", buyer.node_id, "denied").stdout.decode()
    buy("picky", "")
    assert seller.log().count("`writable`") == 2


def test_a_socket_outside_the_sandbox_needs_writable(daemons, buyer, tmp_path, monkeypatch):
    require_sandbox(landlock.ABI_CONNECT)
    monkeypatch.chdir(tmp_path)  # The absolute path may be too long for a socket.
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("database.sock")
        server.listen()
        allowed = service("allowed", command=COMMAND, writable=["../database.sock"])
        seller = daemons("seller", [service("plain", command=COMMAND), allowed])
        buy = buying_from(seller.start(), buyer)
        expect(buy, "plain", {"connect ../database.sock": "EACCES"})
        expect(buy, "allowed", {"connect ../database.sock": "ok"})


def test_an_adapter_is_confined_and_uses_the_proxy_of_the_daemon(daemons, monkeypatch):
    require_sandbox()
    pytest.importorskip("a2a")
    listen = partial(socket.create_server, ("127.0.0.1", 0))
    with listen() as proxy, listen() as agent:
        proxy.settimeout(60)
        url = f"http://127.0.0.1:{agent.getsockname()[1]}"
        entry = service("agent", a2a={"url": url}, env={"no_proxy": "", "NO_PROXY": ""})
        del entry["worker"]
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        seller = daemons("seller", [entry]).start()
        buyer = daemons("buyer")
        buyer.peers = [seller.as_peer()]
        command = [buyer.start().program, "--config", buyer.config, "buy", "seller", "agent", "x"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as buying:
            try:
                with proxy.accept()[0] as connection:
                    assert connection.recv(100).startswith(f"GET {url}/".encode())
            finally:
                buying.kill()
    pid = seller.process.pid
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    (adapter,) = (
        each for each in children if "adapters" in Path(f"/proc/{each}/cmdline").read_text()
    )
    assert "NoNewPrivs:\t1\nSeccomp:\t2" in Path(f"/proc/{adapter}/status").read_text()


def test_without_landlock_a_service_must_say_sandbox_false(daemons, buyer):
    seller = daemons("seller", [service("echo", sandbox=True)])
    seller.write_config()
    without = [*OLD_KERNEL, "0"]
    command = [*without, seller.program, "--config", seller.config]
    refused = subprocess.run([*command, "run"], capture_output=True, text=True, timeout=60)
    assert refused.returncode == 78 and "`sandbox = false`" in refused.stderr
    tried = subprocess.run([*command, "try", "echo", "hello"], capture_output=True, text=True)
    assert tried.returncode == 78 and "`sandbox = false`" in tried.stderr
    assert b"needs Landlock" in subprocess.run([*command, "doctor"], capture_output=True).stdout

    seller.services[0]["sandbox"] = False
    assert buying_from(seller.start(wrapper=without), buyer)("echo", "hello") == "hello"
    seller.services[0]["sandbox"] = True
    seller.write_config()
    assert b"`sandbox = false`" in seller.cli("reload").stderr
