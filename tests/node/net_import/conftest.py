import functools
import json
import shutil
from contextlib import contextmanager

import pytest

from tallynode.config.load import load
from tallynode.journal import admissions, orders
from tallynode.journal.writer import offline_snapshot
from tallynode.node.net_import.importer import import_stores
from tallynode.node.recovery.audit import audit
from tests.support import net_stores
from tests.support.daemon import MOCK, service
from tests.support.external import NET_VERSIONS

SEEDS = {**net_stores.SEEDS, "stranger": b"\x33" * 32}


class Migration:
    """A copy of Net's sample stores, and nodes with the identities that wrote them."""

    def __init__(self, daemons, directory, stores):
        self.stores = shutil.copytree(stores, directory / "net")
        self.stores.chmod(0o700)
        for file in self.stores.iterdir():
            file.chmod(0o600)
        self.now = (self.read("a2a-journal.json")["records"][0]["updated_at"] + 60) * 10**9
        self._daemons = daemons

    def node(self, name, **terms):
        price = {**MOCK, "amount": "2500", "pay_to": net_stores.PAY_TO}
        offer = service("summarize", max_in_flight=8, retention_secs=3600) | {"price": price}
        node = self._daemons(name, [offer | terms], seed=SEEDS[name])
        node.write_config()
        return node

    def read(self, name):
        return json.loads((self.stores / name).read_bytes())

    @contextmanager
    def editing(self, name):
        yield (store := self.read(name))
        (self.stores / name).write_text(json.dumps(store))

    def into(self, node, *names, dry_run=False):
        sources = [self.stores / name for name in names] or [self.stores]
        return import_stores(load(node.config), sources, self.now, dry_run=dry_run)

    def contents(self, node):
        """Its tasks and its orders, by id, from a journal that passes `verify`."""
        with offline_snapshot(node.directory / "journal.db") as db:
            assert audit(db).problems == []
            sold = {admission.task_id: admission for admission in admissions.everything(db)}
            return sold, {order.brief.task_id: order for order in orders.everything(db)}


@pytest.fixture(scope="session")
def sample_stores(tmp_path_factory):
    """Returns the directory of the stores that a given version of Net has written."""
    return functools.cache(
        lambda version: net_stores.write_stores(version, tmp_path_factory.mktemp("stores"))
    )


@pytest.fixture
def migration(daemons, tmp_path, sample_stores):
    return Migration(daemons, tmp_path, sample_stores(NET_VERSIONS[-1]))


@pytest.fixture(params=NET_VERSIONS)
def migration_of_each_version(request, daemons, tmp_path, sample_stores):
    return Migration(daemons, tmp_path, sample_stores(request.param))
