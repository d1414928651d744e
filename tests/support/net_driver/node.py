"""The operations of the Net driver. In their arguments, `node` is the other side's node id."""

import asyncio
import functools
import ipaddress
import json
import os
import socket
import subprocess
import threading
import time
from collections import Counter

import net

from tests.support.net_driver.load import Load

DEFAULT_REVISION = "r1"
BOUNDS = {
    "max_prompt_bytes": 1024,
    "max_context_refs": 8,
    "max_tags": 8,
    "max_tag_bytes": 64,
    "max_in_flight": 64,
}
RETENTION = {
    "reservation_ttl_secs": 600,
    "reservation_retention_secs": 7 * 86400,
    "retention_secs": 3600,
}
FINAL_STATES = ("completed", "failed", "cancelled", "interrupted")


def require_test_address(address):
    """Return a host:port address unchanged, or refuse it if it may not be on this machine.

    The namespaces of tests/support/namespaces.py have no way out, so any address is safe there.
    """
    isolated = "testnet0" in dict(socket.if_nameindex()).values()
    if not (isolated or ipaddress.ip_address(address.rpartition(":")[0].strip("[]")).is_loopback):
        raise ValueError(f"{address} is not a loopback address")
    return address


def _poll(read_record, states, seconds):
    deadline, pause = time.monotonic() + seconds, 0.0001
    while (record := read_record()) is None or record["state"]["state"] not in states:
        if time.monotonic() > deadline:
            raise TimeoutError(f"after {seconds} s the state is {record and record['state']}")
        time.sleep(pause)
        pause = min(pause * 2, 0.05)
    return record


class Executor:
    """The work that the node sells, with a log of every start.

    The prompt `sleep:SECONDS` waits, `fail` fails, and `big:N` returns N bytes. Any other prompt
    is returned as the result.
    """

    def __init__(self, log):
        self._log = log
        self._descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)

    async def run(self, task_id, prompt, refs, tags, **offer):
        # An unbuffered write survives SIGKILL, and adds no fsync to a benchmark.
        os.write(self._descriptor, json.dumps(task_id).encode() + b"\n")
        verb, _, argument = prompt.partition(":")
        if prompt == "fail":
            raise RuntimeError("asked to fail")
        if verb == "big":
            return "x" * int(argument)
        if verb == "sleep":
            await asyncio.sleep(float(argument))
        return prompt

    def starts(self):
        return Counter(json.loads(line) for line in self._log.read_text().splitlines())


class Node:
    """A Net node that can sell and buy. Each `op_*` method is one operation of the driver."""

    def __init__(self, options):
        self._options = options
        self._state = options.state
        self._state.mkdir(parents=True, exist_ok=True)
        self._mesh = net.NetMesh(
            options.bind,
            options.psk,
            identity_seed=options.seed,
            permissive_channels=False,
            reflex_override=options.reflex,
            try_port_mapping=False,
        )
        self._executor = Executor(self._state / "runs.jsonl")
        self._lock = threading.Lock()
        self._provider = self._gateway = self._serving = self._refusal = None
        self._principal = {}

    def identity(self):
        return {
            "addr": self._mesh.local_addr,
            "public_key": self._mesh.public_key,
            "entity_id": bytes(self._mesh.entity_id).hex(),
            "node_id": self._mesh.node_id,
            "version": net.__version__,
        }

    def _path(self, name):
        return str(self._state / name)

    def _seller(self):
        with self._lock:
            if self._provider is None:
                self._provider = net.PaymentProvider(
                    self._mesh,
                    self._path("engine.json"),
                    billing_log_path=self._path("billing.jsonl"),
                    unsafe_dev_mock_facilitator=True,
                )
            return self._provider

    def _buyer(self):
        with self._lock:
            if self._gateway is None:
                self._gateway = net.CapabilityGateway(
                    self._mesh,
                    payment_policy_path=self._path("policy.json"),
                    payment_profile=self._options.profile,
                    a2a_purchase_path=self._path("purchases.json"),
                )
            return self._gateway

    @functools.cached_property
    def _rpc(self):
        return net.MeshRpc(self._mesh)

    # The mesh

    def op_accept(self, node):
        """Wait for one handshake. Net allows this only before `start`."""
        return self._mesh.accept(node)

    def op_connect(self, addr, public_key, node):
        """Dial a node that is waiting in `accept`."""
        self._mesh.connect(require_test_address(addr), public_key, node)

    def op_connect_via(self, node, public_key, coordinator):
        """Dial a started node whose announcement has arrived. That node needs --reflex."""
        self._mesh.connect_direct(node, public_key, coordinator)

    def op_classify_nat(self):
        """Ask two peers for this node's public address, and return the kind of NAT."""
        self._mesh.reclassify_nat()
        return self._mesh.nat_type()

    def op_nat_of(self, node):
        """Return the kind of NAT that another node announces."""
        return self._mesh.peer_nat_type(node)

    def op_traversal_stats(self):
        return self._mesh.traversal_stats()

    def op_start(self):
        """Begin to receive packets. All the operations below need this."""
        self._mesh.start()

    def op_info(self):
        return {**self.identity(), "peers": self._mesh.peer_count()}

    def op_announce(self, tags=()):
        """Publish capability tags. They may take 10 seconds to arrive."""
        self._mesh.announce_capabilities({"tags": list(tags)})

    def op_find(self, tags=()):
        """Return the ids of the nodes that announce all of these tags."""
        return self._mesh.find_nodes({"require_tags": list(tags)})

    def op_raw(self, node, service, body, headers):
        """Make any RPC call. The body and the values of the headers are given in hex."""
        options = {
            "deadline_ms": 30_000,
            "request_headers": [(name, bytes.fromhex(value)) for name, value in headers],
        }
        try:
            reply = self._rpc.call(node, service, bytes.fromhex(body), options)
        except net.RpcServerError as error:
            return {"error": str(error)}
        return {"body": reply.decode()}

    # Organisations

    def op_adopt(self, authority):
        """Load an authority directory. After this, `serve` admits only members."""
        net.install_org_authority(self._mesh, authority)
        self._principal = {"principal": "same_org"}

    def op_sign_calls(self, membership, grant):
        """Send a proof with every A2A call. Both credentials are given in hex."""
        credentials = net.OrgCredentials(bytes.fromhex(membership), bytes.fromhex(grant), [], [])
        client = net.OrgClient.bind(self._mesh, credentials)
        self._mesh.set_a2a_org_caller(client)
        self._buyer().set_a2a_org_caller(client)

    # Selling

    def op_serve_free(self):
        """Serve as Net's older providers do, with no catalog and no payments."""
        self.op_stop_serving()
        self._serving = self._mesh.serve_a2a(self._executor.run)

    def op_serve(self, services):
        """Serve a catalog, which maps each service's name to its terms.

        The terms may have a `price` in mock money, a `revision`, a `description`, and any key of
        BOUNDS or RETENTION. A second call replaces the catalog. While a task is running, that
        call fails and leaves nothing served.
        """
        catalog = {name: self._offer(name, terms) for name, terms in services.items()}
        self.op_stop_serving()
        self._serving = self._seller().serve_a2a_configured(
            self._executor.run,
            catalog,
            self._path("journal.json"),
            preflight=self._preflight if self._options.preflight else None,
            **self._principal,
        )

    def op_sell_for(self, requirements, facilitator_url):
        """Serve the one service `paid` for a real token."""
        stores = self._path("engine.json"), self._path("billing.jsonl")
        self._provider = net.PaymentProvider(self._mesh, *stores, facilitator_url=facilitator_url)
        prices = json.dumps([requirements])
        terms = net.build_pricing_terms(
            self._mesh.entity_id, self._capability("paid"), prices, True
        )
        catalog = {"paid": self._offer("paid", {}) | {"pricing_terms": terms}}
        self._serving = self._provider.serve_a2a_configured(
            self._executor.run, catalog, self._path("journal.json")
        )

    def _capability(self, service):
        return f"{self._mesh.node_id}/net.a2a.task/{service}"

    def _offer(self, name, terms):
        unknown = terms.keys() - {"price", "revision", "description", *BOUNDS, *RETENTION}
        if unknown:
            raise ValueError(f"service {name!r} has unknown keys: {sorted(unknown)}")
        offer = {key: terms.get(key, default) for key, default in RETENTION.items()}
        offer["bounds"] = {key: terms.get(key, default) for key, default in BOUNDS.items()}
        offer["revision"] = terms.get("revision", DEFAULT_REVISION)
        offer["description"] = terms.get("description")
        if terms.get("price") is not None:
            requirement = {
                "scheme": "mock",
                "network": "mock:net",
                "asset": "musd",
                "amount": str(terms["price"]),
                "payTo": "netpeer",
                "maxTimeoutSeconds": 60,
            }
            offer["pricing_terms"] = self._seller().pricing_terms(
                self._capability(name), json.dumps([requirement])
            )
        return offer

    async def _preflight(self, owner, offer, brief):
        return self._refusal

    def op_preflight(self, refuse=None):
        """Make the preflight refuse with this reason. With no reason, make it admit again."""
        if not self._options.preflight:
            raise ValueError("start the driver with --preflight to use this operation")
        self._refusal = refuse

    def op_stop_serving(self):
        """Withdraw the A2A services. The services for quotes and payments stay."""
        if self._serving is not None:
            self._serving.stop()
            self._serving = None

    def op_unresolved(self):
        return json.loads(self._seller().a2a_unresolved())

    def op_resolve(self, owner, task_id, state, generation=None):
        """Close one entry of the unresolved queue."""
        self._seller().a2a_resolve(
            json.dumps(owner), task_id, json.dumps(state), generation=generation
        )

    def op_billing(self):
        return [json.loads(event) for event in self._seller().read_billing()]

    def op_runs(self, task_id=None):
        """Return how often one task was started, or that count for every task."""
        starts = self._executor.starts()
        return starts if task_id is None else starts[task_id]

    # Buying

    def op_use_wallet(self, network, address, signer):
        """Buy on a chain. `signer` is a program that reads typed data and prints its signature."""

        def sign(typed_data):
            return subprocess.check_output(signer, input=typed_data, text=True).strip()

        policy = self._state / "policy.json"
        policy.write_text(json.dumps({"defaults": {"allowed_networks": [network]}}))
        self._gateway = net.CapabilityGateway(
            self._mesh,
            payment_policy_path=str(policy),
            a2a_purchase_path=self._path("purchases.json"),
            payment_signer_address=address,
            payment_signer=sign,
        )

    def op_describe(self, node):
        return json.loads(self._mesh.describe_a2a(node))

    def op_submit(
        self, node, prompt, service=None, revision=None, task_id=None, context_refs=(), tags=()
    ):
        """Submit a task with no payment."""
        if service is not None and revision is None:
            revision = DEFAULT_REVISION
        return self._mesh.submit_task(
            node,
            prompt,
            list(context_refs),
            list(tags),
            task_id=task_id,
            service=service,
            revision=revision,
        )

    def op_prepare(self, node, service, prompt, task_id=None, context_refs=(), tags=()):
        """Get a reservation and a quote. The next operations take the reply's `prepared`."""
        buyer = self._buyer()
        return json.loads(
            buyer.prepare_task(node, service, prompt, list(context_refs), list(tags), task_id)
        )

    def op_purchase(self, prepared):
        return json.loads(self._buyer().purchase_task(json.dumps(prepared)))

    def op_submit_paid(self, prepared):
        """Submit a task with the proof of payment that this node has stored."""
        return json.loads(self._buyer().submit_task(json.dumps(prepared)))

    def op_submit_with_proof(self, prepared, proof):
        """Submit any brief with any proof. This node records nothing."""
        return self._mesh.submit_task_paid(json.dumps(prepared), json.dumps(proof))

    def op_status(self, node, task_id):
        record = self._mesh.task_status(node, task_id)
        return None if record is None else json.loads(record)

    def op_wait(self, node, task_id, states=FINAL_STATES, seconds=20):
        """Poll until the task is in one of `states`, and return its record."""
        return _poll(lambda: self.op_status(node, task_id), states, seconds)

    def op_cancel(self, node, task_id):
        return self._mesh.cancel_task(node, task_id)

    def op_attempts(self):
        """Return this node's stored purchases."""
        return json.loads(self._buyer().a2a_attempts())

    def op_approve(self, quote_id):
        """Release a purchase that `--profile production` has held."""
        return json.loads(self._buyer().approve_payment(quote_id))

    def op_load(self, node, kind, count, concurrency=1, service=None, prompt="ping", seconds=30):
        """Run `count` tasks of the kind `free` or `paid`, or make `count` calls of `status`.

        A task is done once its status reads `completed`. The reply is the report of `Load.run`.
        """
        load = Load(count, seconds)

        def finish(task_id):
            def read_record():
                load.count("polls")
                return self.op_status(node, task_id)

            state = _poll(read_record, FINAL_STATES, 30)["state"]
            if state["state"] != "completed":
                raise RuntimeError(f"the task ended as {state}")
            return task_id

        def free():
            return finish(self.op_submit(node, prompt, service))

        def paid():
            quoted = load.retry(lambda: self.op_prepare(node, service, prompt), "ok", "busy")
            prepared = quoted["prepared"]
            load.retry(lambda: self.op_purchase(prepared), "paid", "unknown")
            ack = load.retry(lambda: self.op_submit_paid(prepared), "accepted", "retry")
            finish(ack["task_id"])

        def status():
            if self.op_status(node, known_task) is None:
                raise RuntimeError("the provider forgot the task")

        job = {"free": free, "paid": paid, "status": status}[kind]
        known_task = free() if kind == "status" else None
        return load.run(job, concurrency)
