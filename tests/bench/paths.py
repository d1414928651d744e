"""Paths through nftables NATs in network namespaces: `python -m tests.bench.paths [MiB]`."""

import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.bench.artifacts import invocation_for, round_trip_steps
from tests.support.daemon import eventually, service
from tests.support.external import NET_VERSIONS
from tests.support.large_files import echo_service, make_file, ref_of_file
from tests.support.namespaces import Internet
from tests.support.nat_mesh import SELLS, NatMesh, add_net_peer, buy, finds, link_to, path_to
from tests.support.netnode import Rig

TRANSFERS = ("Buyer to provider", "Provider to buyer")


def seconds_of(step):
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def report(name, step):
    seconds = seconds_of(step)
    print(f"| {name} | {seconds:.2f} |", flush=True)


def until_direct(daemon, other, begin):
    begin(daemon, other)
    deadline = time.monotonic() + 60
    while path_to(daemon, other) != "direct":
        assert time.monotonic() < deadline, "the path is still not direct after 60 s"
        time.sleep(0.02)


def measure_tallynodes(buyer, cone, symmetric):
    report("Cone to cone, tallynodes", lambda: until_direct(buyer, cone, buy))
    report("Cone to symmetric, the first task", lambda: buy(buyer, symmetric))
    times, deadline = [], time.monotonic() + 6
    while time.monotonic() < deadline:  # Two attempts at a direct path fail during these tasks.
        times.append(seconds_of(lambda: buy(buyer, symmetric)))
    print(f"| The same, the median of later tasks | {statistics.median(times):.3f} |")
    print(f"| The same, the slowest of later tasks | {max(times):.3f} |")


def measure_net(mesh, buyer, cone):
    seller, net = (mesh.net(NET_VERSIONS[-1], name, "cone") for name in ("net1", "net2"))
    eventually(lambda: {cone.node_id, seller.node_id} <= {*net("find", tags=[SELLS])})

    def connect(target):
        keys = {"node": target.node_id, "public_key": target.public_key}
        net("connect_via", coordinator=mesh.relays[0].node_id, **keys)

    for name, step in {
        "tallynode to Net": lambda: until_direct(buyer, seller, add_net_peer),
        "Net to tallynode": lambda: connect(cone),
        "Net to Net": lambda: connect(seller),
    }.items():
        report(f"Cone to cone, {name}", step)
    assert net("traversal_stats")["punches_succeeded"] == 2


def measure_file(buyer, seller, root, mebibytes):
    _, result = make_file(root / "input", mebibytes, seed=seller.node_id)
    invocation = invocation_for(buyer)
    with closing(invocation.daemon):
        steps = round_trip_steps(invocation, buyer, str(seller.node_id), root)
        seconds = {name: seconds_of(step) for name, step in steps.items()}
    assert ref_of_file(root / "output") == result
    (root / "output").unlink()
    rates = " | ".join(f"{mebibytes / seconds[name]:.1f}" for name in TRANSFERS)
    return f"| {path_to(buyer, seller)} | {rates} |"


def main(mebibytes):
    with tempfile.TemporaryDirectory() as root, Internet() as internet, Rig(root) as rig:
        mesh, services = NatMesh(rig, internet), [service("free"), echo_service(25)]
        buyer = mesh.daemon("buyer", "cone")
        cone, symmetric = (mesh.daemon(nat, nat, services) for nat in ("cone", "symmetric"))
        eventually(lambda: finds(buyer, cone) and finds(buyer, symmetric))

        print("| Path | Seconds |\n|---|---|")
        measure_tallynodes(buyer, cone, symmetric)
        measure_net(mesh, buyer, cone)
        rows = [measure_file(buyer, seller, Path(root), mebibytes) for seller in (cone, symmetric)]
        via = link_to(buyer, symmetric)["via"]
        next(relay for relay in mesh.relays if str(relay.node_id) == via).kill()
        report("A task just after its relay died", lambda: buy(buyer, symmetric))
        print(f"\n| {mebibytes} MiB, in MiB/s | {' | '.join(TRANSFERS)} |\n|---|---|---|")
        print("\n".join(rows))


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]) if sys.argv[1:] else 128)
    except pytest.skip.Exception as missing:
        sys.exit(f"error: the benchmark {missing}")
