"""Real Net nodes with their default settings, and ways to link them to real daemons."""

import json
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.admin_client import UntypedClient
from tests.support.daemon import Daemon, eventually
from tests.support.net_process import NetError, NetProcess

# The ways to link a Net node to a daemon. Net waits for a dial only before it is started.
DIAL_MODES = ("Net dials", "we dial a waiting Net", "we dial a started Net")
# Net now and then loses a call and never resends it. These operations are safe to repeat.
_REPEATABLE = {"describe", "status", "wait", "submit", "submit_with_proof", "raw"}


class NetNode:
    """A real Net node. Call the object with an operation of tests/support/net_driver.

    `begin` starts an operation and returns a Future. `restart` keeps the stores and the node id.
    The node's identity comes from the name of its directory, unless there is a `seed`.
    """

    def __init__(self, version, directory, flags=(), seed=None, wrapper=()):
        self.version, self.directory = version, Path(directory)
        self.name = self.directory.name
        self._flags = [*flags, "--seed", seed.hex() if seed else self.name]
        self._wrapper = wrapper
        self._spawn()

    def _spawn(self):
        self._driver = NetProcess(self.version, self.directory, self._flags, self._wrapper)
        identity = self._driver.identity
        self.node_id, self.address = identity["node_id"], identity["addr"]
        self.public_key, self.entity_id = identity["public_key"], identity["entity_id"]
        self.process, self.begin = self._driver.process, self._driver.send

    def __call__(self, op, timeout=120, **arguments):
        try:
            return self.begin(op, **arguments).result(timeout)
        except NetError as error:
            lost = "timeout" in error.message.lower() or "timed out" in error.message
            if not (lost and op in _REPEATABLE):
                raise
        return self.begin(op, **arguments).result(timeout)

    def close(self):
        self._driver.kill()

    def restart(self):
        self.close()
        self._spawn()

    def as_caller(self):
        """Return the `[[peers]]` entry with which a daemon lets this node dial it."""
        return {"name": self.name, "node_id": str(self.node_id)}

    def as_peer(self):
        """Return the `[[peers]]` entry with which a daemon dials this node."""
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
    """A Net node that buys from one provider."""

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
        """Make one RPC call. The reply has either a `body` or an `error`."""
        headers = [(name, value.hex()) for name, value in headers]
        return self("raw", service=service, body=body.hex(), headers=headers)


class Rig(ExitStack):
    """Makes daemons and Net nodes in one directory, and ends them. None may log a traceback."""

    def __init__(self, directory):
        super().__init__()
        self._directory = Path(directory)

    def daemon(self, services=(), name="us"):
        daemon = Daemon(self._directory / name, services)
        self.callback(_require_clean_log, daemon)
        return self.enter_context(closing(daemon))

    def net(self, version, name="net", flags=(), **options):
        node = NetNode(version, self._directory / name, flags, **options)
        return self.enter_context(closing(node))

    def pair(self, version, services=(), how="Net dials", flags=()):
        daemon, net = self.daemon(services), self.net(version, flags=flags)
        link(daemon, net, how)
        return daemon, net


def _require_clean_log(daemon):
    assert "Traceback" not in daemon.log(), daemon.log()


def link(daemon, net, how="Net dials"):
    """Link a daemon to a Net node that is not yet started. This starts or reloads the daemon."""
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
    return any(peer["connected"] for peer in peers if peer["node_id"] == str(net.node_id))


def admin(daemon):
    return closing(UntypedClient(daemon.directory / "admin.sock"))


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
    """Return the state of one of our orders or tasks in the form that it has on the wire."""
    names = ("state", "result_ref", "error", "detail")
    return {name: order[name] for name in names if order[name] is not None}


def wrapped(document):
    """Encode a document as Net's A2A services do: its JSON becomes a JSON array of bytes."""
    data = document if isinstance(document, bytes) else json.dumps(document).encode()
    return json.dumps(list(data), separators=(",", ":")).encode()


def unwrapped(reply):
    return json.loads(bytes(json.loads(reply["body"])))
