"""Who may do what, with real processes under other user and group ids."""

import json
import os
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.node.admin.curl import Api, linked, with_tables
from tests.support.daemon import TALLYNODE, Daemon, eventually, service
from tests.support.external import program

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

GROUP, USER = 54321, 54322
SHARED = f"[admin]\nread_group = {GROUP}"
MEMBER = {"user": USER, "group": USER, "extra_groups": [7, GROUP]}
STRANGER = {"user": USER, "group": USER, "extra_groups": [7]}
SECRET = "the-secret-text"
QUOTING = ["/bin/sh", "-c", f"echo {SECRET}; exit 1"]
READABLE = {
    *("status", "peers", "tasks", "orders", "artifacts", "unresolved", "earnings", "events"),
    *("members", "prepaid", "spend"),
    "openapi.json",
}


def shared(daemon):
    os.chown(daemon.directory, -1, GROUP)
    daemon.directory.chmod(0o710)
    return with_tables(daemon, SHARED)


@pytest.fixture(scope="module")
def pair():
    services = [service("echo", 5), service("picky", preflight=QUOTING)]
    services.append(service("broken", command=["/bin/sh", "-c", "cat >&2; exit 1"]))
    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o711)
        seller = shared(Daemon(Path(root, "seller"), services))
        buyer = shared(Daemon(Path(root, "buyer")))
        try:
            linked(seller, buyer)
            yield seller, buyer
        finally:
            seller.close()
            buyer.close()


def test_the_group_gets_the_socket_and_no_other_file(pair):
    directory = pair[0].directory
    status = (directory / "admin.sock").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_gid) == (0o660, GROUP)
    for file in (
        *directory.glob("journal.db*"),
        directory / "identity.key",
        directory / "mesh.psk",
    ):
        assert subprocess.run(["cat", file], capture_output=True, **MEMBER).returncode, file


@pytest.mark.parametrize("who", [MEMBER, {"user": USER, "group": GROUP, "extra_groups": []}])
def test_a_reader_gets_the_listed_routes_alone(pair, who):
    reader = Api(pair[0], **who)
    for path, item in reader.get("/v1/openapi.json")["paths"].items():
        for method in item:
            if path == "/v1/events":
                with reader.events() as lines:
                    assert lines() == [{"type": "hello"}]
                continue
            reply = reader.call(method.upper(), path)
            if method == "get" and path.removeprefix("/v1/") in {*READABLE, "/metrics"}:
                assert reply.status == 200, path
            else:
                assert (reply.status, reply.json.get("code")) == (403, "read_only"), path


def test_a_reader_sees_no_prompt_or_result(pair):
    seller, buyer = pair
    selling, buying = Api(seller), Api(buyer)
    readers = Api(seller, **MEMBER), Api(buyer, **MEMBER)
    with readers[0].events() as sold, readers[1].events() as bought:
        for name in ("echo", "picky"):
            assert SECRET in json.dumps(buying.buy(name, SECRET, name))
        buying.buy("broken", SECRET, "broken")
        order = {"peer": "seller", "task_id": "by-hand"}
        buying.post("/v1/orders/prepare", **order, service="echo", prompt=SECRET)
        buying.post("/v1/orders/purchase", **order)
        selling.post(
            "/v1/tasks/resolve", owner=str(buyer.node_id), task_id="by-hand", failed=SECRET
        )
        buying.post("/v1/orders/resolve", **order, resolution="closed", note=SECRET)
        eventually(lambda: bought()[-1].get("event") == "closed")
        eventually(lambda: sold()[-1].get("task", {}).get("state") == "failed")
        assert SECRET not in json.dumps(sold() + bought())
    for full, reader, path in zip((selling, buying), readers, ("tasks", "orders"), strict=True):
        assert SECRET in json.dumps(full.get(f"/v1/{path}"))
        assert reader.get(f"/v1/{path}")["items"][0]["state"] == "completed"
        for name in READABLE - {"events"}:
            assert SECRET not in json.dumps(reader.get(f"/v1/{name}"))


def test_a_stranger_is_refused_even_if_the_mode_lets_them_in(pair):
    daemon = pair[1]
    stranger, socket = Api(daemon, **STRANGER), daemon.directory / "admin.sock"
    daemon.directory.chmod(0o711)
    assert stranger.call("GET", "/v1/status").status == 0
    socket.chmod(0o666)
    for method, path in (("GET", "/v1/status"), ("POST", "/v1/reload"), ("GET", "/absent")):
        reply = stranger.call(method, path)
        assert (reply.status, reply.json.get("code")) == (403, "forbidden")


def test_without_a_group_only_the_daemon_s_user_and_root_get_in(daemons):
    daemon = daemons("own")
    for path in (daemon.directory, *daemon.directory.iterdir()):
        os.chown(path, USER, USER)
    # The capability lets that user reach this Python, wherever it is installed.
    caps = ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    daemon.start(
        [program("setpriv"), f"--reuid={USER}", f"--regid={USER}", "--clear-groups", *caps]
    )
    for who in ({}, STRANGER):
        assert Api(daemon, **who).post("/v1/verify")["ok"]
    daemon.directory.chmod(0o711)
    (daemon.directory / "admin.sock").chmod(0o666)
    assert Api(daemon, user=USER + 1, group=USER).call("GET", "/v1/status").status == 403


def test_a_group_that_the_daemon_cannot_give_is_a_config_error(daemons):
    daemon = with_tables(daemons("lone"), SHARED)
    daemon.write_config()
    command = [program("setpriv"), "--bounding-set=-chown", TALLYNODE, "--config", daemon.config]
    done = subprocess.run([*command, "run"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 78
    assert f"admin.read_group: cannot give admin.sock to group {GROUP}" in done.stderr
    assert not (daemon.directory / "admin.sock").exists()
