from types import SimpleNamespace

import pytest

from tallynode.client import Client
from tests.support.daemon import Daemon, service

DUMP = 'cat; for file in $TALLYNODE_ATTACHMENTS; do echo "|${file##*/}"; cat "$file"; done'


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A seller and a buyer that tests share, so each test uses task ids of its own."""
    directory = tmp_path_factory.mktemp("client")
    services = [
        service("echo", 25, description="Says the text back.", max_in_flight=32),
        service("dump", 1, command=["sh", "-c", DUMP], max_output_bytes=16 << 20),
    ]
    seller, buyer = Daemon(directory / "seller", services), Daemon(directory / "buyer")
    buyer.peers = [seller.as_peer()]
    try:
        yield SimpleNamespace(seller=seller.start(), buyer=buyer.start())
    finally:
        seller.close()
        buyer.close()
    assert "Traceback" not in seller.log() + buyer.log()


@pytest.fixture
def client(pair):
    with Client(pair.buyer.directory) as opened:
        yield opened
