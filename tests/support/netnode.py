"""Real Net nodes with their default settings, and ways to link them to real daemons."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

from tallynode.client.connection import AdminClient
from tests.support.daemon import Daemon, eventually
from tests.support.external import net_python, netpeer_client

RAW_WHEEL = Path(__file__).parents[1] / "interop" / "raw_wheel.py"
DIAL_MODES = ("Net dials", "we dial a waiting Net", "we dial a started Net")
# Net now and then loses a call and never resends it. These are safe to make again.
_REPEATABLE = {"describe", "status", "wait", "submit", "submit_with_proof", "raw"}


class NetError(Exception):
    def __init__(self, message, schematic):
        super().__init__(message)
        self.message, self.schematic = message, schematic


class NetNode:
    """Call it with an operation of the reference peer. `restart` keeps its stores and node id."""

    def __init__(self, version, directory, flags=()):
        self.version, self.directory, self._flags = version, Path(directory), flags
        self.name = self.directory.name
        self._spawn()

    def _spawn(self):
        python = net_python(self.version)
        self._peer = peer = netpeer_client().NetPeer(
            python, self.directory, seed=self.name, flags=self._flags, wrapper=[python, RAW_WHEEL]
        )
        self.node_id, self.address, self.public_key = peer.node_id, peer.addr, peer.public_key
        self.process, self.begin = peer.process, peer.send

    def __call__(self, op, **arguments):
        for last in (op not in _REPEATABLE, True):
            try:
                return self._peer.call(op, **{"timeout": 120, **arguments})
            except netpeer_client().PeerError as error:
                lost = "timeout" in error.message.lower() or "timed out" in error.message
                if last or not lost:
                    raise NetError(error.message, error.schematic) from None
        raise AssertionError("unreachable")

    def close(self):
        self._peer.kill()

    def restart(self):
        self.close()
        self._spawn()

    def as_caller(self):
        return {"name": self.name, "node_id": str(self.node_id)}

    def as_peer(self):
        return {**self.as_caller(), "address": self.address, "noise_public_key": self.public_key}

    def dial(self, other, address=None):
        where = address or other.address
        self("connect", addr=where, public_key=other.public_key, node=other.node_id)

    def dial_net(self, other):
        accepted = other.begin("accept", node=self.node_id)
        self.dial(other)
        accepted.result(60)

    def runs(self, task_id):
        return self("runs", task_id=task_id)


class NetBuyer:
    """A Net node as the buyer from one seller."""

    def __init__(self, net, seller):
        self.net, self._seller = net, seller.node_id

    def __call__(self, op, **arguments):
        return self.net(op, node=self._seller, **arguments)

    def prepare(self, task_id, prompt="hi", service="paid"):
        reply = self("prepare", service=service, prompt=prompt, task_id=task_id)
        assert reply["status"] == "ok", reply
        return reply["prepared"]

    def purchase(self, prepared):
        reply = self.net("purchase", prepared=prepared)
        assert reply["status"] == "paid", reply
        return reply["proof"]

    def pay(self, task_id, prompt="hi", service="paid"):
        prepared = self.prepare(task_id, prompt, service)
        return prepared, self.purchase(prepared)

    def submit(self, prepared, proof):
        return self.net("submit_with_proof", prepared=prepared, proof=proof)

    def start(self, task_id, prompt="hi", service="paid"):
        """Submit a task to the service named `free`, or buy it from any other."""
        if service == "free":
            assert self("submit", prompt=prompt, service=service, task_id=task_id) == task_id
        else:
            reply = self.net("submit_paid", prepared=self.pay(task_id, prompt, service)[0])
            assert (reply["status"], reply.get("task_id")) == ("accepted", task_id), reply

    def buy(self, task_id, prompt="hi", service="paid"):
        self.start(task_id, prompt, service)
        return self.outcome(task_id)

    def outcome(self, task_id):
        return self("wait", task_id=task_id, seconds=60)["state"]

    def state(self, task_id):
        record = self("status", task_id=task_id)
        return record and record["state"]

    def raw(self, service, body, headers=()):
        """`{"body"}` or `{"error"}` for one RPC call."""
        headers = [(name, value.hex()) for name, value in headers]
        return self("raw", service=service, body=body.hex(), headers=headers)


class Rig(ExitStack):
    """Makes nodes under one directory, and ends them. No daemon may have logged a traceback."""

    def __init__(self, directory):
        super().__init__()
        self._directory = Path(directory)

    def daemon(self, services=(), name="us"):
        daemon = Daemon(self._directory / name, services)
        self.callback(_require_clean_log, daemon)
        return self.enter_context(closing(daemon))

    def net(self, version, name="net", flags=()):
        return self.enter_context(closing(NetNode(version, self._directory / name, flags)))

    def pair(self, version, services=(), how="Net dials", flags=()):
        daemon, net = self.daemon(services), self.net(version, flags=flags)
        link(daemon, net, how)
        return daemon, net


def _require_clean_log(daemon):
    assert "Traceback" not in daemon.log(), daemon.log()


def link(daemon, net, how="Net dials"):
    """Link a Net node that is not yet started, starting or reloading the daemon."""
    others = [peer for peer in daemon.peers if peer["name"] != net.name]
    daemon.peers = [*others, net.as_caller() if how == "Net dials" else net.as_peer()]
    if how == "we dial a started Net":
        net("start")
    if daemon.process is None:
        daemon.start()
    else:
        daemon.write_config()
        post(daemon, "/v1/reload")
    if how == "Net dials":
        net.dial(daemon)
    elif how == "we dial a waiting Net":
        net("accept", node=daemon.node_id)
    if how != "we dial a started Net":
        net("start")
    eventually(lambda: is_connected(daemon, net), 60)


def is_connected(daemon, net):
    peers = get(daemon, "/v1/status")["peers"]
    return any(it["connected"] for it in peers if it["node_id"] == str(net.node_id))


def admin(daemon):
    return closing(AdminClient(daemon.directory / "admin.sock"))


def get(daemon, path, **query):
    with admin(daemon) as client:
        return client.get(path, **query)


def post(daemon, path, **fields):
    with admin(daemon) as client:
        return client.post(path, **fields)


def spent(daemon):
    return int(get(daemon, "/v1/status")["spend"][0]["today"])


def counters(daemon):
    return get(daemon, "/v1/status")["counters"]


def completed(result):
    return {"state": "completed", "result_ref": result}


def state_of(order):
    """The wire's form of the state in one of our orders or tasks."""
    names = ("state", "result_ref", "error", "detail")
    return {name: order[name] for name in names if order[name] is not None}


def wrapped(document):
    """A document as Net's A2A services carry it: its JSON, as a JSON array of bytes."""
    data = document if isinstance(document, bytes) else json.dumps(document).encode()
    return json.dumps(list(data), separators=(",", ":")).encode()


def unwrapped(reply):
    return json.loads(bytes(json.loads(reply["body"])))
