"""Real daemon processes, driven through the command line as an operator would drive them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

from tallynode.node.executors.reaper import PID_BITS, node_marks
from tallynode.node.executors.sandbox.directories import ServiceDirectories
from tallynode.node.executors.sandbox.support import why_unsupported
from tallynode.node.recovery import offline
from tallynode.wire.identity import Identity
from tests.support.forked import COMMAND_MODULES, DAEMON_MODULES, ForkServer

TALLYNODE = str(Path(sys.executable).with_name("tallynode"))
STDOUT = 1  # Pytest captures what is written to this descriptor.
PSK = bytes.fromhex("5a" * 32)  # The mesh key. The Net driver has the same default.
COMMAND = [sys.executable, "-ISs", str(Path(__file__).with_name("work.py"))]
WORKER = [*COMMAND, "worker"]
# This preflight refuses while the node's directory has a file named `refuse`. The file's contents
# are the reason.
PREFLIGHT = ["/bin/sh", "-c", "! cat refuse 2>/dev/null"]
MOCK = {"network": "mock:net", "asset": "musd"}


def eventually(probe, seconds=30):
    """Call `probe` until it returns a true value, and return that value."""
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return value


def free_port(kind=socket.SOCK_DGRAM):
    with socket.socket(type=kind) as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


def service(name, price=None, **keys):
    """Return a `[[services]]` entry that runs work.py as a worker, unless `command` is given."""
    return {
        "id": name,
        "revision": "r1",
        "price": "free" if price is None else {**MOCK, "amount": str(price)},
        "reservation_retention_secs": 604800,
        **({} if "command" in keys else {"worker": WORKER}),
        **keys,
    }


def _toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def table_text(title, keys):
    return "\n".join([title, *(f"{key} = {_toml(value)}" for key, value in keys.items()), ""])


def _init_with(program, directory, address, seed):
    """Make the node's directory with the `init` command of another installation."""
    seed = seed or os.urandom(32)
    with tempfile.NamedTemporaryFile("w") as mesh_key:
        print(PSK.hex(), file=mesh_key, flush=True)
        keys = ["--identity-key", "-", "--mesh-key", mesh_key.name]
        command = [program, "init", directory, "--listen", address, *keys]
        subprocess.run(command, input=seed.hex().encode(), stdout=subprocess.DEVNULL, check=True)
    return Identity.from_seed(seed)


class Daemon:
    """A node's directory, and the daemon that runs in it.

    The attributes `node`, `peers`, `services`, `spend`, `payments`, `assets`, `market` and
    `paywall` are the sections of node.toml. Change them, and then call `start` or `reload`.

    `program` is the `tallynode` command that makes the directory and runs the node. With a `psk` of
    None, the node makes a mesh key and owns that mesh.

    Tasks run in the default sandbox. A task that leaves a file for its test writes under `marks/`.

    Within `forking`, the daemon and its commands are forked, unless `may_fork` is set to False.
    """

    may_fork = False
    daemon_server = command_server = None

    def __init__(
        self, directory, services=(), seed=None, program=TALLYNODE, is_released=False, psk=PSK
    ):
        self.directory, self.program, self.is_released = Path(directory), program, is_released
        self.address = f"127.0.0.1:{free_port()}"
        if program == TALLYNODE:  # A call is much faster than a command.
            identity = offline.init(self.directory, self.address, seed, psk)
        else:
            identity = _init_with(program, self.directory, self.address, seed)
        self.marks = self.directory / "marks"
        self.marks.mkdir()
        self.name = self.directory.name
        self.node_id, self.entity_id = identity.node_id, identity.entity_id.hex()
        self.public_key = identity.noise_public.hex()
        self.config = self.directory / "node.toml"
        self.node = {"listen": self.address}
        self.peers = []
        self.services = list(services)
        self.spend = [{**MOCK, "max_per_task": "5000", "max_per_day": "1000000000"}]
        self.payments, self.assets = {"settlement": "mock"}, []
        self.console_table = None
        self.market = self.paywall = self.organisation = None
        self.remote_agents = []
        self.process = None

    def as_peer(self):
        """Return the `[[peers]]` entry with which another daemon dials this one."""
        return {
            "name": self.name,
            "node_id": str(self.node_id),
            "address": self.address,
            "noise_public_key": self.public_key,
        }

    def use_chain(self, chain, wallet=None, facilitator=None):
        """Settle on the local chain. A wallet may spend 1 USDC a task and 1,000 USDC a day."""
        self.payments, self.assets, self.spend = {"settlement": "x402"}, [chain.asset()], []
        if facilitator is not None:
            self.payments["facilitator_url"] = facilitator.url
        if wallet is not None:
            wallet.save(self.directory)
            self.payments["wallet_key_file"] = "wallet.key"
            token = {key: self.assets[0][key] for key in ("network", "asset")}
            self.spend = [{**token, "max_per_task": "1 USDC", "max_per_day": "1000 USDC"}]
        return self

    def with_console(self):
        """Serve a console on a port that stays the same after a restart."""
        self.console_table = {"listen": f"127.0.0.1:{free_port(socket.SOCK_STREAM)}"}
        return self

    def write_config(self):
        tables = [("[node]", self.node), ("[payments]", self.payments)]
        if self.market is not None:
            tables.append(("[market]", self.market))
        if self.paywall is not None:
            tables.append(("[paywall]", self.paywall))
        if self.console_table is not None:
            tables.append(("[console]", self.console_table))
        if self.organisation is not None:
            tables.append(("[organisation]", self.organisation))
        for name in ("peers", "assets", "spend", "remote_agents"):
            tables += [(f"[[{name}]]", entry) for entry in getattr(self, name)]
        tables += [("[[services]]", self._with_sandbox_keys(entry)) for entry in self.services]
        text = "\n".join(table_text(title, keys) for title, keys in tables)
        self.config.write_text(text, encoding="utf-8")

    def _with_sandbox_keys(self, entry):
        """Let a service write to runs.jsonl and under marks/. The last release has no sandbox."""
        (self.directory / "runs.jsonl").touch()
        if self.is_released:
            return entry
        writable = ["runs.jsonl", "marks", *entry.get("writable", ())]
        return {**({"sandbox": False} if why_unsupported() else {}), **entry, "writable": writable}

    def _is_forked(self):
        return self.may_fork and self.program == TALLYNODE

    def start(self, wrapper=()):
        self.write_config()
        ready = self.log().count(" is ready on ")
        with (self.directory / "daemon.log").open("ab") as log:
            command = [*wrapper, self.program, "--config", self.config, "run"]
            if self._is_forked() and not wrapper:
                with open(os.devnull) as null:
                    streams = null.fileno(), STDOUT, log.fileno()
                    self.process = self.daemon_server.start(command, *streams)
            else:
                self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)

        def is_ready():
            assert self.process.poll() is None, self.log()
            return self.log().count(" is ready on ") > ready

        eventually(is_ready, 60)
        return self

    def reload(self):
        self.write_config()
        self.json("reload")

    def upgrade(self):
        """Stop a node of the released version, and start this checkout in the same directory."""
        self.stop()
        self.program, self.is_released = TALLYNODE, False
        return self.start()

    def kill(self):
        self.process.kill()
        self.process.wait(30)

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def close(self):
        if self.process is not None and self.process.poll() is None:
            self.kill()
        if self.process is not None and self.directory.exists():
            # A killed daemon leaves its tasks' temporary files for its next start to remove.
            label = f"{node_marks(self.directory).start >> PID_BITS:x}"
            ServiceDirectories(self.directory / "homes", label).remove_leftovers()

    def log(self):
        path = self.directory / "daemon.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def runs(self):
        """Return how often each task was started, according to the log that work.py keeps."""
        path = self.directory / "runs.jsonl"
        return Counter(map(json.loads, path.read_text().splitlines() if path.exists() else ()))

    def cli(self, *arguments, stdin=b"", timeout=120):
        command = [self.program, "--config", self.config, *map(str, arguments)]
        if self._is_forked():
            return self.command_server.run(command, stdin, timeout)
        return subprocess.run(command, input=stdin, capture_output=True, timeout=timeout)

    def json(self, *arguments, exits=0, **options):
        done = self.cli(*arguments, "--json", **options)
        assert done.returncode == exits, (done.stdout, done.stderr, self.log())
        return json.loads(done.stdout)

    def task(self, task_id):
        return self._find("task", task_id)

    def order(self, task_id):
        return self._find("order", task_id)

    def _find(self, noun, task_id):
        return next((row for row in self.json(noun, "list") if row["task_id"] == task_id), None)


@contextmanager
def forking():
    """Let every `Daemon` save the time of its imports. A benchmark must not use this."""
    with (
        closing(ForkServer(DAEMON_MODULES)) as daemon_server,
        closing(ForkServer(COMMAND_MODULES)) as command_server,
        mock.patch.multiple(
            Daemon, may_fork=True, daemon_server=daemon_server, command_server=command_server
        ),
    ):
        yield
