"""A scratch host: a real systemd in private namespaces, with tallynode in /opt/tallynode."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.daemon import eventually
from tests.support.external import program, require_sandbox
from tests.systemd import installation

SYSTEM_PYTHON = "/usr/bin/python3"  # The service's users must be able to read the interpreter.
NAMESPACES = ("--mount", "--pid", "--net", "--uts", "--ipc", "--cgroup")
PATH = "/opt/tallynode/bin:/usr/sbin:/usr/bin:/sbin:/bin"
LIFETIME_SECS = "900"


class Host:
    def __init__(self, init):
        # Nothing is run unless the namespaces are the scratch host's.
        guard = ("/bin/sh", "-c", 'test -e /scratch-host && exec /bin/sh -ec "$0"')
        self._enter = (program("nsenter"), f"--target={init}", *NAMESPACES, *guard)

    def attempt(self, script, stdin=""):
        return subprocess.run(
            [*self._enter, script],
            input=stdin,
            capture_output=True,
            text=True,
            env={"PATH": PATH},
            umask=0o022,
            timeout=120,
        )

    def sh(self, script, stdin=""):
        """As root."""
        done = self.attempt(script, stdin)
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}\n{self.log()}"
        return done.stdout.strip()

    def json(self, script):
        return json.loads(self.sh(f"{script} --json"))

    def show(self, unit, name):
        return self.sh(f"systemctl show --value --property={name} {unit}")

    def log(self):
        return self.attempt("cat /var/log/units").stdout


def own_cgroup():
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    tree = next(
        (mount[1] for mount in mounts if mount[2] == "cgroup2" and "rw" in mount[3].split(",")),
        None,
    )
    if tree is None:
        pytest.skip("needs a writable cgroup2 tree")
    return Path(tree + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


def remove_cgroup(cgroup):
    with suppress(OSError):  # Busy until its last process is gone.
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)
    return not cgroup.exists()


def child_of(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().strip()


@pytest.fixture
def root():
    if os.geteuid() != 0:
        pytest.skip("needs root")


@pytest.fixture
def host(root, tmp_path):
    require_sandbox()
    for name in ("/lib/systemd/systemd", SYSTEM_PYTHON, "ip", "nsenter", "pivot_root", "setpriv"):
        program(name)
    if subprocess.run([program("unshare"), *NAMESPACES, "--fork", "true"]).returncode != 0:
        pytest.skip("needs the right to make namespaces")
    cgroup = own_cgroup() / f"tallynode-test-{os.getpid()}"

    for name in ("opt", "root"):
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o755)
    wheel = installation.build_wheel(tmp_path)
    script = installation.install(wheel, tmp_path / "opt/tallynode", python=SYSTEM_PYTHON)
    _, _, body = script.read_text().partition("\n")
    script.write_text(f"#!/opt/tallynode/bin/python\n{body}")

    cgroup.mkdir()
    enter = ("sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup)
    unshare = ("unshare", *NAMESPACES, "--fork", "--kill-child")
    boot = ("sh", Path(__file__).with_name("boot.sh"), tmp_path)
    with (tmp_path / "boot.log").open("w") as log:
        process = subprocess.Popen(
            [*enter, "timeout", "--signal=KILL", LIFETIME_SECS, *unshare, *boot],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            umask=0o022,
            start_new_session=True,
        )
    try:

        def booted():
            assert process.poll() is None, (tmp_path / "boot.log").read_text()
            init = (parent := child_of(process.pid)) and child_of(parent)
            is_up = init and Host(init).attempt("systemctl is-system-running").returncode == 0
            return is_up and Host(init)

        yield eventually(booted, 60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()
        eventually(lambda: remove_cgroup(cgroup))
