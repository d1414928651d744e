import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.daemon import service
from tests.support.external import NET_VERSIONS
from tests.support.netnode import Rig, link

STRUCTURED = [sys.executable, "-ISs", str(Path(__file__).with_name("a2a_worker.py"))]
DUMP = 'cat; for file in $TALLYNODE_ATTACHMENTS; do echo "|${file##*/}"; cat "$file"; done'


@pytest.fixture(scope="session")
def mesh(tmp_path_factory):
    """A buyer, which also hosts a market, and its seller. Each test uses ids of its own."""
    with Rig(tmp_path_factory.mktemp("front-ends")) as rig:
        services = [
            service("echo", 25, description="Says it back.", max_output_bytes=16 << 20),
            service("agent", 5, worker=STRUCTURED),
            service("dump", 1, command=["sh", "-c", DUMP]),
            service("costly", 900),
            service("dear", 3000),
            service("ruinous", 9000),
        ]
        seller, buyer = rig.daemon(services, "seller"), rig.daemon(name="buyer")
        buyer.peers, buyer.market = [seller.as_peer()], {}
        buyer.spend[0]["approve_above"] = "1000"
        yield SimpleNamespace(rig=rig, seller=seller.start(), buyer=buyer.start())


@pytest.fixture(scope="session")
def net(mesh):
    """A real Net node, which the buyer knows as bob."""
    node = mesh.rig.net(NET_VERSIONS[-1], "bob")
    link(mesh.buyer, node, "we dial a started Net")
    node("serve", services={"summarize": {"price": 7}})
    return node
