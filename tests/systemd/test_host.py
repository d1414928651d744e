"""The shipped units, installed from a wheel by the documented command, under a real systemd.

One host serves every step, since making it takes longer than any of them.
"""

import json
import re
import shlex

import pytest

from tests.support import confinement
from tests.support.confinement import CURIOUS
from tests.support.daemon import eventually, table_text
from tests.support.external import ROOT

HOME = "/var/lib/tallynode"
SELLER = f"tallynode --config {HOME}"
BUYER = "tallynode --config /var/lib/tallynode-buyer"
DROP_INS = "/etc/systemd/system/tallynode.service.d"

SPEND = """
[payments]
settlement = "mock"
[[spend]]
network = "mock:net"
asset = "musd"
max_per_task = "5000"
max_per_day = "1000000"
"""


def documented(heading):
    """The shell blocks of one section of the manual, for a root that has no sudo."""
    section = (
        (ROOT / "docs/guide/systemd.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    )
    blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
    assert blocks
    return "".join(blocks).replace("sudo ", "")


def free_service(name, command, extra=""):
    return (
        f'[[services]]\nid = "{name}"\nrevision = "r1"\nprice = "free"\n'
        f"command = {json.dumps(command)}\nreservation_retention_secs = 600\n{extra}\n"
    )


def buy(host, service, prompt):
    return host.json(f"{BUYER} buy tallynode {service} {shlex.quote(prompt)}")["result_ref"]


def start_nap(host, task_id, seconds):
    host.sh(f"{BUYER} buy tallynode nap {seconds} --task-id {task_id} --no-wait")
    return eventually(
        lambda: host.attempt(f"cat /var/lib/tallytask.homes/nap/{task_id}").stdout.strip()
    )


def state(host, task_id):
    return next(
        task["state"] for task in host.json(f"{SELLER} task list") if task["task_id"] == task_id
    )


def is_gone(host, pid):
    return host.attempt(f"test -e /proc/{pid}").returncode != 0


def a_new_provider_sells_a_paid_task(host):
    refused = host.attempt("cp /opt/tallynode/bin/tallynode /root; /root/tallynode service install")
    assert "is under /root, which the units hide" in refused.stderr
    assert host.sh("ls /var/lib") == ""
    host.sh("cd /root; cat > summarize.sh", "#!/bin/sh\ntr a-z A-Z\n")
    host.sh(f"cd /root\n{documented('Start a provider')}")
    assert host.show("tallynode", "StatusText").startswith("Ready")
    host.sh(documented("Several nodes"))
    host.sh(f"{{ cat; {SELLER} id; }} >> /var/lib/tallynode-buyer/node.toml", SPEND)
    host.sh("systemctl reload tallynode@buyer")
    assert buy(host, "summarize", "some text") == "SOME TEXT"
    assert [task["amount"] for task in host.json(f"{SELLER} task list")] == ["2500"]


def reload_adds_services_and_refuses_a_bad_file(host):
    daemon = host.show("tallynode", "MainPID")
    host.sh(f"cat > {HOME}/curious.py", CURIOUS.read_text())
    nap = 'read secs; echo $$ > "$HOME/$TALLYNODE_TASK_ID"; exec sleep $secs'
    services = free_service("curious", ["./curious.py"], "max_memory_bytes = 200_000_000")
    host.sh(f"cat >> {HOME}/node.toml", services + free_service("nap", ["sh", "-c", nap]))
    host.sh(f"chown tallynode {HOME}/curious.py; chmod 700 {HOME}/curious.py")
    assert "tasks run as tallytask" in host.attempt(f"{SELLER} check").stderr
    assert host.attempt("systemctl reload tallynode").returncode != 0
    assert len(host.json(f"{SELLER} status")["services"]) == 1
    host.sh(f"cd {HOME}; chmod 755 curious.py; chmod 644 node.toml; chown root node.toml")
    assert "node.toml: is open to other users" in host.attempt(f"{SELLER} reload").stderr
    host.sh(f"chown tallynode {HOME}/node.toml; systemctl reload tallynode")
    assert len(host.json(f"{SELLER} status")["services"]) == 3
    assert host.show("tallynode", "MainPID") == daemon
    assert host.show("tallynode", "ActiveState") == "active"


def keys_become_credentials(host):
    identity = host.json(f"{SELLER} id")
    host.sh(documented("Keys as credentials"))
    assert host.json(f"{SELLER} status")["node_id"] == identity["node_id"]
    host.sh(f"rm {HOME}/mesh.psk")  # As with an encrypted credential.
    assert host.json(f"{SELLER} id") == identity
    host.sh(f"{SELLER} check; {SELLER} reload; ln -s /etc/tallynode/mesh.psk {HOME}")


def a_task_is_kept_from_the_keys(host):
    daemon, runner, other = (
        host.show(unit, "MainPID")
        for unit in ("tallynode", "tallynode-runner", "tallynode-runner@buyer")
    )
    host.sh(f"{SELLER} backup {HOME}/copy.db")
    files = ("identity.key", "mesh.psk", "node.toml", "journal.db", "journal.db-wal", "copy.db")
    sockets = (
        *("admin.sock", "../tallynode-buyer/admin.sock"),
        *("/run/tallynode-runner.sock", "/run/tallynode-runner-buyer.sock"),
    )
    expected = {
        **{f"read {name}": "EACCES" for name in files},
        **{f"connect {path}": "EACCES" for path in sockets},
        "read ../tallynode-buyer/identity.key": "EACCES",
        "read ../tallytask-buyer": "EACCES",
        "read /run/credentials/tallynode.service/identity.key": "EACCES",
        f"read /proc/{runner}/mem": "ENOENT",
        f"read /proc/{runner}/fd/3": "ENOENT",
        f"read /proc/{daemon}/mem": "ENOENT",
        f"read /proc/{other}/mem": "ENOENT",
        f"signal {daemon}": "EPERM",
        f"signal {other}": "EPERM",
        "write summarize.sh": "EACCES",
        "remove /run/tallynode-runner.sock": "EACCES",
        "allocate 300000000": "ENOMEM",
        "allocate 100000000": "ok",
        "read summarize.sh": "ok",
        "read .": "ok",
        "read /proc/meminfo": "ok",
        "write $HOME/notes": "ok",
        "write $TMPDIR/notes": "ok",
        "network": "ok",
        "jit": "ok",
    }
    outcomes = buy(host, "curious", "\n".join(expected)).split()
    assert dict(zip(expected, outcomes, strict=True)) == expected
    assert host.show("tallynode-runner", "MemoryMax").isdigit()


def every_kind_of_program_is_confined(host, node, outside, shared, start):
    """`start` starts or reloads the seller, and returns the process id of its daemon."""
    seller, name = f"tallynode --config {node}", node.rpartition("/")[2]
    host.sh(confinement.files_script(node, outside, shared))
    services = confinement.services("/usr/bin/python3", outside, shared)
    host.sh(f"cat >> {node}/node.toml", "".join(table_text("[[services]]", s) for s in services))
    host.sh(f"cd {node}; chown -R --reference=. node.toml~ models sibling.py")
    host.sh(f"{seller} backup {node}/copy; cp -p {node}/copy {node}/models/copy")
    daemon = start()

    def printed(service, prompt):
        done = host.attempt(f"{BUYER} buy {name} {service} {shlex.quote(prompt)}")
        return done.stdout if done.returncode == 0 else done.stderr

    confinement.check(printed, daemon, "/opt/tallynode", outside, shared)


def tasks_are_confined_under_the_units(host):
    def reload():
        host.sh("systemctl reload tallynode")
        return host.show("tallynode", "MainPID")

    host.sh("install -d -o tallytask /var/lib/tallytask/shared")
    every_kind_of_program_is_confined(
        host, HOME, "/srv/outside", "/var/lib/tallytask/shared", reload
    )


def tasks_are_confined_under_tallynode_run(host, user, port):
    home, node = f"/home/{user}", f"/home/{user}/node-of-{user}"
    seller = f"setpriv --reuid {user} --regid {user} --clear-groups env HOME={home} tallynode"
    host.sh(f"echo 'u {user} -' | systemd-sysusers -; mkdir -p {home}/shared")
    host.sh(f"tallynode init {node} --listen 127.0.0.1:{port} --mesh-key {HOME}/mesh.psk")
    host.sh(f"tallynode --config {node} id >> /var/lib/tallynode-buyer/node.toml")

    def start():
        host.sh(f"chown -R {user}:{user} {home}; systemctl reload tallynode@buyer")
        daemon = host.sh(f"{seller} --config {node} run >> /var/log/units 2>&1 & echo $!")
        eventually(lambda: host.attempt(f"test -S {node}/admin.sock").returncode == 0)
        return daemon

    every_kind_of_program_is_confined(host, node, f"{home}/outside", f"{home}/shared", start)


def a_task_reads_its_attachment_and_no_other(host):
    script = (
        'f="$TALLYNODE_ATTACHMENT_1"; ls artifacts/store || ls artifacts/work || chmod u+w "$f"'
        ' || { id -un; cat "$f"; }'
    )
    service = free_service("files", ["sh", "-c", script], "max_output_bytes = 4_000_000")
    host.sh(f"cat >> {HOME}/node.toml; systemctl reload tallynode", service)
    host.sh("umask 077; head -c 3000000 /dev/urandom > /root/private")
    host.sh(f"{BUYER} buy tallynode files '' --attach /root/private > /root/result")
    host.sh("echo tallytask | cat - /root/private | cmp - /root/result")
    stranger = "setpriv --reuid tallytask-buyer --regid tallytask-buyer --clear-groups"
    assert "denied" in host.attempt(f"{stranger} stat {HOME}/artifacts/work").stderr


def a_monitoring_group_reads_the_status(host):
    host.sh("echo 'u prometheus -' | systemd-sysusers -")
    host.sh(documented("Monitoring"))
    monitor = f"setpriv --reuid prometheus --regid prometheus --init-groups {SELLER}"
    assert host.json(f"{monitor} status")["services"]
    assert host.attempt(f"{monitor} reload").returncode == 1
    assert buy(host, "curious", "connect admin.sock") == "EACCES"


def a_dead_runner_loses_its_task_and_is_replaced(host):
    task = start_nap(host, "orphan", 300)
    host.sh(f"kill -KILL {host.show('tallynode-runner', 'MainPID')}")
    assert buy(host, "summarize", "again") == "AGAIN"
    assert is_gone(host, task)
    assert state(host, "orphan") == "interrupted"


def stop_lets_a_task_finish(host):
    start_nap(host, "last", 3)
    host.sh("systemctl stop tallynode")
    assert host.show("tallynode", "Result") == "success"
    assert host.show("tallynode", "ExecMainStatus") == "0"
    eventually(lambda: host.show("tallynode-runner", "ActiveState") == "inactive")


def root_leaves_nothing_that_the_service_cannot_open(host):
    host.sh(f"rm {HOME}/journal.db.owner; {SELLER} check; {SELLER} backup {HOME}/stopped.db")
    host.sh(f"install -m 600 {HOME}/stopped.db /root; {SELLER} restore /root/stopped.db")
    assert host.sh(f"find {HOME} -user root -type f") == f"{HOME}/summarize.sh"
    host.sh(f"printf '[Service]\\nWatchdogSec=4\\n' > {DROP_INS}/watchdog.conf")
    host.sh("tallynode service install; systemctl start tallynode")
    assert state(host, "last") == "completed"


def the_watchdog_restarts_a_hung_daemon(host):
    task = start_nap(host, "hung", 300)
    restarts = host.show("tallynode", "NRestarts")
    daemon = host.show("tallynode", "MainPID")
    host.sh(f"kill -STOP {daemon}; rm {DROP_INS}/watchdog.conf")
    eventually(lambda: host.show("tallynode", "NRestarts") != restarts)
    host.sh("systemctl daemon-reload")
    eventually(lambda: host.show("tallynode", "ActiveState") == "active")
    assert is_gone(host, task)
    assert is_gone(host, daemon)
    assert state(host, "hung") == "interrupted"


def what_needs_the_operator_is_not_restarted(host):
    host.sh("systemctl stop tallynode")
    for status, damage in (("65", ": > journal.db"), ("78", "echo '[oops' >> node.toml")):
        host.sh(f"cd {HOME}; {damage}")
        assert host.attempt("systemctl start tallynode").returncode != 0
        assert host.show("tallynode", "ExecMainStatus") == status
        assert host.show("tallynode", "SubState") == "failed"  # Not "auto-restart".


@pytest.mark.timeout(900)  # This includes building and installing the wheel.
def test_the_life_of_a_service(host):
    a_new_provider_sells_a_paid_task(host)
    reload_adds_services_and_refuses_a_bad_file(host)
    keys_become_credentials(host)
    a_task_is_kept_from_the_keys(host)
    tasks_are_confined_under_the_units(host)
    tasks_are_confined_under_tallynode_run(host, "root", 7601)
    tasks_are_confined_under_tallynode_run(host, "ordinary", 7602)
    a_task_reads_its_attachment_and_no_other(host)
    a_monitoring_group_reads_the_status(host)
    a_dead_runner_loses_its_task_and_is_replaced(host)
    stop_lets_a_task_finish(host)
    root_leaves_nothing_that_the_service_cannot_open(host)
    the_watchdog_restarts_a_hung_daemon(host)
    what_needs_the_operator_is_not_restarted(host)
    assert "Traceback" not in host.log()
