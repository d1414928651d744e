"""Loads a `Config` from node.toml and the key files, and says which changes need a restart."""

import re
import tomllib
from pathlib import Path

from tallynode.config import addresses, programs, sections
from tallynode.config.console import read_console_address
from tallynode.config.errors import ConfigError
from tallynode.config.files import read_text
from tallynode.config.keys import load_identity, read_mesh_key
from tallynode.config.layout import IDENTITY_KEY
from tallynode.config.market import read_market, read_remote_agents
from tallynode.config.model import Config, MarketSettings
from tallynode.config.money import read_payments, read_spend
from tallynode.config.organisation import read_organisation
from tallynode.config.paywall import read_paywall
from tallynode.config.services import read_services
from tallynode.config.table import Table

MAX_CONFIG_BYTES = 4 << 20
MAX_KEY_PARTS = 100

# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}"""
)


def load(path: Path) -> Config:
    """Read and validate a node's config. Raises ConfigError for the first mistake that is found."""
    # The path is not resolved: if node.toml is a symbolic link, the keys are beside the link.
    path = path.absolute()
    directory = path.parent
    root = Table(path, _parse(path))
    root.check_keys("")
    node = root.table("node")
    node.check_keys("[node]")
    listen = node.required(
        "listen", addresses.listen_address, 'write an address such as "127.0.0.1:7450"'
    )
    payments = read_payments(root)
    identity = load_identity(directory)
    return Config(
        path=path,
        identity=identity,
        psk=read_mesh_key(directory),
        listen=listen,
        advertise=node.optional("advertise", addresses.remote_address),
        on_unresolved=node.optional("on_unresolved", programs.argv(directory, directory)),
        **node.settings(Config),
        read_group=sections.read_admin_group(root),
        artifacts=sections.read_artifacts(root),
        metrics_listen=sections.read_metrics_address(root),
        console_listen=read_console_address(root),
        peers=(peers := sections.read_peers(root, identity.node_id)),
        unproved=sections.read_unproved(root),
        organisation=(organisation := read_organisation(root, identity)),
        settlement=payments.settlement,
        accept_prepaid=payments.accept_prepaid,
        facilitator=payments.facilitator,
        wallet=payments.wallet,
        assets=payments.assets,
        denied_providers=sections.read_denied_providers(root, peers),
        spend=read_spend(root, payments),
        services=(services := read_services(root, peers, payments)),
        market=read_market(root, payments, services),
        paywall=read_paywall(root, services, organisation),
        remote_agents=read_remote_agents(root, peers, services),
    )


def require_reloadable(old: Config, new: Config) -> None:
    """Raise ConfigError if `new` changes a setting that a running daemon cannot change."""
    for file, key, is_same in (
        (new.path, "node.listen", new.listen == old.listen),
        (new.path, "admin.read_group", new.read_group == old.read_group),
        (new.path, "metrics.listen", new.metrics_listen == old.metrics_listen),
        (new.path, "console.listen", new.console_listen == old.console_listen),
        (new.path, "market", _fixed_settings(new.market) == _fixed_settings(old.market)),
        (new.path, "paywall.listen", _paywall_address(new) == _paywall_address(old)),
        (old.directory / IDENTITY_KEY, None, new.identity == old.identity),
    ):
        if not is_same:
            raise ConfigError(file, key, "has changed, which takes a restart")


def _fixed_settings(market: MarketSettings | None) -> object:
    return market and (market.network, market.asset)


def _paywall_address(config: Config) -> object:
    return config.paywall and config.paywall.listen


def _parse(path: Path) -> dict[str, object]:
    text = read_text(path, MAX_CONFIG_BYTES)
    too_deep = ConfigError(path, None, "is nested too deeply; no setting needs more than 4 levels")
    if _LONG_DOTTED_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause = f"is not valid TOML: {error}{_syntax_hint(text, str(error))}"
        raise ConfigError(path, None, cause) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:  # Python limits the number of digits in an integer.
        raise ConfigError(path, None, "has a number with thousands of digits") from None


def _syntax_hint(text: str, message: str) -> str:
    """Name the causes of a syntax error that are hard to see at the position that tomllib gives."""
    if message.startswith(("Cannot declare", "Cannot overwrite")):
        return "; each key, and each heading in single brackets, may appear only once"
    position = re.search(r"at line (\d+), column (\d+)", message)
    if position is None:
        return ""
    line = text.split("\n")[int(position[1]) - 1]
    character = line[int(position[2]) - 1 :][:1]
    if line.startswith("```"):
        return "; remove the Markdown code fence"
    if character and character in "\u2018\u2019\u201c\u201d\u201e":
        return '; replace the curly quotes with straight ones (")'
    if character and not character.isprintable():
        return f"; remove the invisible character U+{ord(character):04X}"
    if message.startswith(("Invalid value", "Expected newline")) and "=" in line:
        return "; text and addresses go in quotes, and true and false are in lower case"
    return ""
