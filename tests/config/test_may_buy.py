"""A service's `may_buy`."""

import pytest

from tallynode.config.errors import ConfigError
from tallynode.config.load import load
from tallynode.config.model import MayBuy
from tests.support.daemon import Daemon, service

EMBED = {"services": ["embed"], "budget": "300"}


def loaded(directory, may_buy, spends=True, **keys):
    node = Daemon(directory / "node", [service("work", 25, may_buy=may_buy, **keys)])
    node.spend = node.spend if spends else []
    node.write_config()
    return load(node.config).services[0].may_buy


def test_the_asset_and_the_daily_limit_have_defaults(tmp_path):
    assert loaded(tmp_path, EMBED) == MayBuy(("embed",), "mock:net", "musd", "300", "3000")


@pytest.mark.parametrize(
    ("may_buy", "keys", "cause"),
    [
        (True, {}, "must be a table"),
        ({"services": ["embed"]}, {}, "budget.*is missing"),
        (EMBED | {"services": "embed"}, {}, "must list from 1 to 64"),
        (EMBED | {"budgets": "1"}, {}, "did you mean `budget`"),
        (EMBED | {"max_refunded_per_day": "299"}, {}, "at least `budget`"),
        (EMBED, {"spends": False}, r"needs a \[\[spend\]\] entry"),
        (EMBED, {"command": ["cat"]}, "only for a `function` or a `worker`"),
    ],
)
def test_a_mistake_is_named(tmp_path, may_buy, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        loaded(tmp_path, may_buy, **keys)
