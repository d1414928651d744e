"""Which settings a running node cannot change."""

from tallynode.config import layout
from tallynode.config.errors import ConfigError
from tallynode.config.model import Config, MarketSettings


def require_reloadable(old: Config, new: Config) -> None:
    for file, key, same in (
        (new.path, "node.listen", new.listen == old.listen),
        (new.path, "admin.read_group", new.read_group == old.read_group),
        (new.path, "metrics.listen", new.metrics_listen == old.metrics_listen),
        (new.path, "market", _fixed_of(new.market) == _fixed_of(old.market)),
        (old.directory / layout.IDENTITY_KEY, None, new.identity == old.identity),
        (old.directory / layout.MESH_KEY, None, new.psk == old.psk),
    ):
        if not same:
            raise ConfigError(file, key, "has changed, which takes a restart")


def _fixed_of(market: MarketSettings | None) -> object:
    return market and (market.network, market.asset, market.console)
