import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from tallynode.client import connection
from tallynode.node.cli import program
from tests.support.admin_client import UntypedClient
from tests.support.daemon import Daemon


class MarketDaemon(Daemon):
    settings = ""

    def write_config(self):
        super().write_config()
        with self.config.open("a") as config:
            config.write(f"\n[market]\n{self.settings}")


@pytest.fixture(scope="session")
def market_daemon():
    return MarketDaemon


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A market, and a guest that owns its profiles `client`, `provider` and `outsider`."""
    directory = tmp_path_factory.mktemp("interfaces")
    with (
        closing(MarketDaemon(directory / "host")) as host,
        closing(Daemon(directory / "guest")) as guest,
    ):
        host.settings = 'console = "127.0.0.1:0"\n'
        guest.peers = [host.as_peer()]
        host.start()
        guest.start()
        with closing(UntypedClient(host.directory / "admin.sock")) as api:
            for name in ("client", "provider", "outsider"):
                api.post("/v1/market/add_profile", name=name, owner=str(guest.node_id))
            api.post("/v1/market/deposit", name="client", amount=str(10**9))
        yield SimpleNamespace(host=host, guest=guest)
    assert "Traceback" not in host.log() + guest.log()


@pytest.fixture
def api(pair):
    """The admin sockets of both."""
    with (
        closing(UntypedClient(pair.host.directory / "admin.sock")) as host,
        closing(UntypedClient(pair.guest.directory / "admin.sock")) as guest,
    ):
        yield SimpleNamespace(host=host, guest=guest)


@pytest.fixture
def cli(capfdbinary, monkeypatch):
    """`tallynode market …` in this process, which is far cheaper than starting one."""
    opened = []

    class Tracked(connection.AdminClient):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            opened.append(self)

    monkeypatch.setattr(connection, "AdminClient", Tracked)

    def run(daemon, *words):
        capfdbinary.readouterr()
        status = program.run(["--config", str(daemon.config), "market", *map(str, words)])
        while opened:
            opened.pop().close()
        out, err = capfdbinary.readouterr()
        value = json.loads(out) if "--json" in words else None
        return SimpleNamespace(status=status, out=out, err=err.decode(), value=value)

    return run
