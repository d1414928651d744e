"""Real daemons and Net nodes behind nftables NATs and firewalls, in network namespaces.

These tests check where the packets go. `tests/node/mesh/test_paths.py` checks on the mock clock
whatever depends on timing, and `python -m tests.bench.paths` measures the times in namespaces.
"""

import pytest

from tests.support.daemon import eventually, service
from tests.support.external import NET_VERSIONS
from tests.support.namespaces import PORT, Internet, daemon_on
from tests.support.nat_mesh import SELLS, NatMesh, add_net_peer, buy, finds, link_to, path_to
from tests.support.netnode import NetBuyer, completed, counters, post

NET = NET_VERSIONS[-1]
FREE = [service("free")]


@pytest.fixture
def internet():
    with Internet() as internet:
        yield internet


@pytest.fixture
def mesh(internet, rig):
    return NatMesh(rig, internet)


def kill_relays(mesh):
    for relay in mesh.relays:
        relay.kill()


def test_tallynodes_go_direct_through_cone_nats_and_outlive_a_relay_otherwise(mesh):
    buyer = mesh.daemon("buyer", "cone")
    cone, symmetric = (mesh.daemon(nat, nat, FREE) for nat in ("cone", "symmetric"))
    eventually(lambda: finds(buyer, cone) and finds(buyer, symmetric))
    assert (buy(buyer, cone), buy(buyer, symmetric)) == ("hi", "hi")
    eventually(lambda: path_to(buyer, cone) == path_to(cone, buyer) == "direct")
    assert path_to(buyer, symmetric) == "relayed"

    via = link_to(buyer, symmetric)["via"]
    dead, spare = sorted(mesh.relays, key=lambda relay: str(relay.node_id) != via)
    dead.kill()
    assert buy(buyer, symmetric) == "hi"
    assert link_to(buyer, symmetric)["via"] == str(spare.node_id)

    spare.kill()
    assert buy(buyer, cone) == "hi"


def test_we_request_a_punch_to_net(mesh, release):
    buyer = mesh.daemon("buyer", "cone")
    cone, symmetric = (mesh.net(release, nat, nat) for nat in ("cone", "symmetric"))
    add_net_peer(buyer, cone)
    eventually(lambda: path_to(buyer, cone) == "direct")
    # `punches_succeeded` counts only a punch in which a keep-alive from Net arrived. On a busy
    # machine the path can become direct without one, so this test does not check that counter.
    punches = counters(buyer)["punches"]
    assert punches > 0

    add_net_peer(buyer, symmetric)
    assert buy(buyer, symmetric) == "hi"
    eventually(lambda: counters(buyer)["punches"] > punches)
    assert path_to(buyer, symmetric) == "relayed"

    kill_relays(mesh)
    assert buy(buyer, cone) == "hi"


def test_net_punches_to_us_and_to_net_with_us_as_coordinator(mesh):
    ours, symmetric = (mesh.daemon(nat, nat, FREE) for nat in ("cone", "symmetric"))
    theirs, buyer = (mesh.net(NET, name, "cone") for name in ("theirs", "buyer"))
    sellers = ours, theirs, symmetric
    eventually(lambda: {each.node_id for each in sellers} <= {*buyer("find", tags=[SELLS])})
    for seller, nat in zip(sellers, ("cone", "cone", "symmetric"), strict=True):
        eventually(lambda: buyer("nat_of", node=seller.node_id) == nat)  # noqa: B023
    for seller in (ours, theirs):
        keys = {"node": seller.node_id, "public_key": seller.public_key}
        buyer("connect_via", coordinator=mesh.relays[0].node_id, **keys)
    stats = buyer("traversal_stats")
    assert (stats["punches_succeeded"], stats["relay_fallbacks"]) == (2, 0)
    assert counters(mesh.relays[0])["punches_coordinated"] == 2

    kill_relays(mesh)
    assert NetBuyer(buyer, ours).buy("t", service="free") == completed("hi")
    assert path_to(ours, buyer) == "direct"
    task_id = buyer("submit", node=theirs.node_id, prompt="hi")
    assert NetBuyer(buyer, theirs).outcome(task_id) == completed("hi")


def test_net_pays_through_a_relay_and_reads_its_result_after_a_punch(mesh):
    seller, net = mesh.daemon("seller", "cone", [service("paid", 25)]), mesh.net(NET, "net", "cone")
    eventually(lambda: net("nat_of", node=seller.node_id) == "cone")
    buyer = NetBuyer(net, seller)

    def dial():
        buyer("connect_via", coordinator=mesh.relays[0].node_id, public_key=seller.public_key)
        return buyer("describe") and path_to(seller, net)

    net.gateway.configure(f"route add blackhole {seller.gateway.ip}")
    assert dial() == "relayed"
    buyer.start("t")
    net.gateway.configure(f"route del blackhole {seller.gateway.ip}")
    eventually(lambda: dial() == "direct", 60)
    assert buyer.outcome("t") == completed("hi")


def test_net_coordinates_our_punch_and_a_used_session_goes_direct_when_idle(mesh):
    net_relay = mesh.net_relay(NET)
    seller = mesh.net(NET, "seller", "cone", net_relay)
    buyer = mesh.daemon("buyer", "cone", relays=[net_relay])
    add_net_peer(buyer, seller)
    assert buy(buyer, seller) == "hi"
    eventually(lambda: path_to(buyer, seller) == "direct", 60)
    assert counters(buyer)["punches"]
    net_relay.close()
    assert buy(buyer, seller) == "hi"


@pytest.mark.parametrize("listen", ["0.0.0.0", "[::]"])
def test_replies_leave_from_the_address_that_was_dialed(internet, rig, listen):
    host, buyer_host = internet.public_host(), internet.public_host()
    second_ip, second_ipv6 = internet.add_addresses(host)
    buyer_host.add_firewall()
    seller = daemon_on(rig, host, "seller", listen=listen)
    # The kernel would answer from only one address of each family, so dial every address.
    ips = [host.ip, second_ip] + [f"[{host.ipv6}]", f"[{second_ipv6}]"] * (listen == "[::]")
    for number, ip in enumerate(ips):
        entry = seller.as_peer() | {"address": f"{ip}:{PORT}"}
        buyer = rig.daemon(name=f"buyer{number}")
        buyer.node["listen"], buyer.peers = f"{listen}:{PORT + number}", [entry]
        reply = post(buyer.start(buyer_host.wrapper), "/v1/ping", peer="seller", timeout_secs=20)
        assert reply["ok"], reply["cause"]
        assert ip.strip("[]") in reply["link"]["address"]


def test_a_name_has_several_records_of_either_family(internet, rig, tmp_path):
    silent, host, buyer_host = (internet.public_host() for _ in range(3))
    hosts = tmp_path / "hosts"
    records = (silent.ipv6, silent.ip, host.ipv6, host.ip)
    hosts.write_text("".join(f"{ip} seller.test\n" for ip in records))
    # Only the last record is both an address of the seller's host and an IPv4 address.
    seller = daemon_on(
        rig, host, "seller", listen="seller.test", wrapper=host.with_hosts_file(hosts)
    )
    entry = seller.as_peer() | {"address": f"seller.test:{PORT}"}
    wrapper = buyer_host.with_hosts_file(hosts)
    buyer = daemon_on(rig, buyer_host, "buyer", [entry], listen="[::]", wrapper=wrapper)
    reply = post(buyer, "/v1/ping", peer="seller", timeout_secs=20)
    assert reply["ok"], reply["cause"]
    assert host.ip in reply["link"]["address"]
