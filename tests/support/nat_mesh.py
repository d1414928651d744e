"""Real daemons and Net nodes behind NATs, joined by two public relays."""

from tests.support.daemon import eventually
from tests.support.namespaces import daemon_on, net_on
from tests.support.netnode import get, post

SELLS = "nrpc:net.a2a.task"


def link_to(daemon, other):
    links = get(daemon, "/v1/peers")["items"]
    return next((row for row in links if row["node_id"] == str(other.node_id)), {})


def path_to(daemon, other):
    return link_to(daemon, other).get("path")


def finds(daemon, other):
    found = get(daemon, "/v1/find", service="free")["items"]
    return any(row["node_id"] == str(other.node_id) for row in found)


def buy(buyer, seller, prompt="hi"):
    """Buy the service `free`, and return the result."""
    order = post(buyer, "/v1/buy", peer=str(seller.node_id), service="free", prompt=prompt)
    assert order["state"] == "completed", order
    return order["result_ref"]


class NatMesh:
    """Two public daemons, to which every other node links. Net needs two to classify its NAT."""

    def __init__(self, rig, internet):
        self.rig, self.internet = rig, internet
        self.relays = [daemon_on(rig, internet.public_host(), f"relay{n}") for n in (1, 2)]

    def daemon(self, name, nat, services=(), relays=None):
        relays, host = relays or self.relays, self.internet.host_behind_nat(nat)
        daemon = daemon_on(self.rig, host, name, [each.as_peer() for each in relays], services)
        daemon.gateway = host.gateway
        eventually(lambda: all(path_to(daemon, each) for each in relays))
        return daemon

    def net(self, version, name, nat, net_relay=None):
        """Start a Net node that sells, and that has announced its public address."""
        host = self.internet.host_behind_nat(nat)
        net = net_on(self.rig, host, version, name)
        net.gateway = host.gateway
        for relay in self.relays:
            relay.peers.append(net.as_caller())
            relay.write_config()
            post(relay, "/v1/reload")
            net.dial(relay)
        if net_relay is not None:
            net.dial_net(net_relay)
            net_relay("start")
        net("start")
        assert net("classify_nat") == nat
        net("serve_free")
        return net

    def net_relay(self, version):
        """Make a public Net node. It starts when `net` links another Net node to it."""
        return net_on(self.rig, self.internet.public_host(), version, "net-relay")


def add_net_peer(daemon, net):
    """Give a daemon the key of a Net node, but no address, so that the daemon dials that node."""
    daemon.peers.append(net.as_caller() | {"noise_public_key": net.public_key})
    daemon.write_config()
    post(daemon, "/v1/reload")
