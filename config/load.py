"""node.toml and the key files beside it -> a Config."""

import re
import tomllib
from pathlib import Path

from tallynode.config import monitoring, programs, values
from tallynode.config.access import read_unproved
from tallynode.config.artifacts import read_artifacts
from tallynode.config.errors import ConfigError
from tallynode.config.keys import load_identity, read_key
from tallynode.config.layout import MESH_KEY
from tallynode.config.market import read_market
from tallynode.config.model import STOP_TIMEOUT_SECS, Config
from tallynode.config.money import read_payments, read_spend
from tallynode.config.peers import read_peers, read_relay_rate
from tallynode.config.services import read_services
from tallynode.config.table import Table
from tallynode.config.text import read_text

MAX_CONFIG_BYTES = 4 << 20
MAX_KEY_PARTS = 100

# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_DOTTED_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}"""
)


def load(path: Path) -> Config:
    """Raises ConfigError, for the first mistake that it meets."""
    path = path.absolute()  # Not resolved: the directory of a linked config is that of the link.
    directory = path.parent
    root = Table(path, _parse(path))
    root.check_keys("")
    node = root.table("node")
    node.check_keys("[node]")
    listen = node.required(
        "listen", values.listen_address, 'write an address such as "127.0.0.1:7450"'
    )
    payments = read_payments(root)
    identity = load_identity(directory)
    stop_timeout = node.optional("stop_timeout_secs", values.integer(0, 86_400, " of seconds"))
    return Config(
        path=path,
        identity=identity,
        psk=read_key(directory / MESH_KEY),
        listen=listen,
        advertise=node.optional("advertise", values.remote_address),
        relay_bytes_per_sec=read_relay_rate(node),
        on_unresolved=node.optional("on_unresolved", programs.argv(directory, directory)),
        stop_timeout_secs=STOP_TIMEOUT_SECS if stop_timeout is None else stop_timeout,
        log_level=node.optional("log_level", monitoring.log_level) or "info",
        read_group=monitoring.read_group(root),
        artifacts=read_artifacts(root),
        metrics_listen=monitoring.read_metrics_address(root),
        peers=(peers := read_peers(root, identity.node_id)),
        unproved=read_unproved(root),
        settlement=payments.settlement,
        facilitator=payments.facilitator,
        wallet=payments.wallet,
        assets=payments.assets,
        spend=read_spend(root, payments),
        services=(services := read_services(root, peers, payments)),
        market=read_market(root, payments, services),
    )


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
    except ValueError:  # Python's own limit on the digits of an integer.
        raise ConfigError(path, None, "has a number with thousands of digits") from None


def _syntax_hint(text: str, message: str) -> str:
    """tomllib gives a position; this adds the causes that are hard to see there."""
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
