"""One table of node.toml, read key by key so that every error knows where it is."""

import difflib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from attrs import evolve, frozen

from tallynode.config.errors import ConfigError
from tallynode.config.values import show

T = TypeVar("T")

# Every table's keys, so that a key under the wrong heading can be told where it belongs.
KEYS: Mapping[str, tuple[str, ...]] = {
    "": (
        "node",
        "peers",
        "payments",
        "assets",
        "spend",
        "services",
        "artifacts",
        "admin",
        "metrics",
        "market",
        "access",
    ),
    "[market]": ("network", "asset", "review_secs", "console", "agents"),
    "[[market.agents]]": ("profile", "service"),
    "[node]": (
        "listen",
        "advertise",
        "relay_bytes_per_sec",
        "on_unresolved",
        "stop_timeout_secs",
        "log_level",
    ),
    "[access]": ("unproved",),
    "[artifacts]": ("max_bytes", "max_bytes_per_peer", "min_free_bytes", "retention_secs"),
    "[admin]": ("read_group",),
    "[metrics]": ("listen",),
    "[[peers]]": ("name", "node_id", "address", "noise_public_key", "sealed"),
    "[payments]": (
        "settlement",
        "facilitator_url",
        "facilitator_token_file",
        "wallet_key_file",
        "wallet_signer",
        "wallet_address",
    ),
    "[[assets]]": (
        "network",
        "asset",
        "symbol",
        "decimals",
        "eip712_name",
        "eip712_version",
        "rpc_url",
        "confirmations",
        "max_refunds_per_day",
        "extra",
    ),
    "[[spend]]": (
        "network",
        "asset",
        "max_per_task",
        "max_per_day",
        "max_per_provider_per_day",
        "approve_above",
    ),
    "[[services]]": (
        "id",
        "revision",
        "price",
        "command",
        "worker",
        *("function", "python", "a2a", "temporal", "processes", "secrets", "reattach", "health"),
        "reservation_retention_secs",
        "description",
        "directory",
        "preflight",
        "allow",
        "min_trust",
        "default",
        "max_in_flight",
        "max_reservations_per_peer",
        "max_prompt_bytes",
        "max_context_refs",
        "max_tags",
        "max_tag_bytes",
        "reservation_ttl_secs",
        "retention_secs",
        "timeout_secs",
        "max_output_bytes",
        "max_attachment_bytes",
        "max_long_prompt_bytes",
        "max_memory_bytes",
        "refund_on_failure",
        "interrupted_as_failed",
    ),
    "a service's a2a": ("url", "token_file", "token_header", "ca_file"),
    "a service's temporal": (
        *("workflow", "task_queue", "server", "namespace", "needs_pollers"),
        *("tls", "api_key_file", "ca_file", "cert_file", "key_file"),
    ),
    "a service's price": ("network", "asset", "amount", "pay_to"),
}


@frozen
class Table:
    file: Path
    data: Mapping[str, object]
    path: str = ""
    subject: str = ""  # Such as "service 'summarize'".

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def error(self, key: str | None, cause: str) -> ConfigError:
        where = self.path if key is None else self._path_of(key)
        return ConfigError(self.file, f"{where} ({self.subject})" if self.subject else where, cause)

    def about(self, noun: str, key: str) -> "Table":
        """The same table, whose errors also name it by one of its values."""
        value = self.data.get(key)
        return evolve(self, subject=f"{noun} {show(value)}") if isinstance(value, str) else self

    def check_keys(self, kind: str) -> None:
        for key in self.data:
            if key not in KEYS[kind]:
                raise self.error(key, f"unknown key; {_suggest(key, kind)}")

    def optional(self, key: str, parse: Callable[[object], T]) -> T | None:
        return self.required(key, parse) if key in self.data else None

    def required(self, key: str, parse: Callable[[object], T], hint: str = "") -> T:
        if key not in self.data:
            raise self.error(key, f"is missing; {hint}" if hint else "is missing")
        try:
            return parse(self.data[key])
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def table(self, key: str) -> "Table":
        value = self.data.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, f"must be one table, headed [{key}] in single brackets")
        return evolve(self, data=value, path=self._path_of(key))

    def tables(self, key: str) -> list["Table"]:
        entries, path = self.data.get(key, []), self._path_of(key)
        if not isinstance(entries, list) or not all(isinstance(e, dict) for e in entries):
            raise self.error(key, f"each entry must be headed [[{path}]], in double brackets")
        return [Table(self.file, entry, f"{path}[{index}]") for index, entry in enumerate(entries)]

    def _path_of(self, key: str) -> str:
        shown = key if re.fullmatch(r"[A-Za-z0-9_-]{1,80}", key) else show(key)
        return f"{self.path}.{shown}" if self.path else shown


def _suggest(key: str, kind: str) -> str:
    homes = [home for home, keys in KEYS.items() if home and key in keys]
    if homes and f"{key}s" not in KEYS[kind]:  # [[service]] is a slip, though agents have that key.
        return f"it belongs in {' or '.join(homes)}"
    nearest = difflib.get_close_matches(key[:80].lower(), KEYS[kind], n=1)
    if nearest:
        return f"did you mean `{nearest[0]}`?"
    return f"the keys here are {', '.join(KEYS[kind])}"
