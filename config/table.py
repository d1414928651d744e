"""Reads one table of node.toml key by key, so that every error names the table and the key."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from attrs import NOTHING, Attribute, AttrsInstance, evolve, fields, frozen

from tallynode.config import model
from tallynode.config.errors import ConfigError
from tallynode.config.tokens import Asset
from tallynode.config.values import Setting, show

T = TypeVar("T")


def _settings_of(record: type[AttrsInstance]) -> "Iterator[tuple[Attribute[Any], Setting]]":
    for field in fields(record):
        for annotation in getattr(field.type, "__metadata__", ()):
            if isinstance(annotation, Setting):
                yield field, annotation


def _keys_of(record: type[AttrsInstance]) -> tuple[str, ...]:
    return tuple(field.name for field, _ in _settings_of(record))


# The keys of each table. Most are derived from the settings classes. A key is named here only if no
# field of its table's class has the key's name.
_TABLE_KEYS: Mapping[str, tuple[str, ...]] = {
    "[node]": _keys_of(model.Config),
    "[[peers]]": _keys_of(model.Peer),
    "[payments]": (
        *("settlement", "facilitator_url", "facilitator_token_file", "facilitator_auth"),
        *("wallet_key_file", "wallet_signer", "wallet_address", "trust_facilitator"),
        "accept_prepaid",
    ),
    "facilitator_auth": ("kind", "key_id", "key_file"),
    "[[assets]]": (*_keys_of(Asset), "extra"),
    "[[spend]]": _keys_of(model.SpendLimit),
    "[[services]]": (
        *_keys_of(model.Service),
        *_keys_of(model.Audience),
        *("command", "worker", "function", "a2a", "temporal"),
        *("python", "processes", "concurrency", "secrets", "reattach", "health", "typed"),
    ),
    "a service's price": _keys_of(model.Price),
    "a service's may_buy": model.MayBuy.__struct_fields__,
    "a service's a2a": ("url", "token_file", "token_header", "ca_file"),
    "a service's temporal": (
        *("workflow", "task_queue", "server", "namespace", "needs_pollers"),
        *("tls", "api_key_file", "ca_file", "cert_file", "key_file"),
    ),
    "[buying]": ("deny",),
    "[artifacts]": _keys_of(model.ArtifactSettings),
    "[admin]": ("read_group",),
    "[metrics]": ("listen",),
    "[console]": ("listen",),
    "[market]": (*_keys_of(model.MarketSettings), "console"),
    "[[market.agents]]": _keys_of(model.Agent),
    "[paywall]": _keys_of(model.PaywallSettings),
    "[[remote_agents]]": _keys_of(model.RemoteAgent),
    "[access]": ("unproved",),
    "[organisation]": ("authority", "dispatcher_grant", "revocations", "sell_to", "buy_from"),
}
# The same, with the top level of the file under "". Its keys are the headings that have no dot.
KEYS: Mapping[str, tuple[str, ...]] = {
    "": tuple(name.strip("[]") for name in _TABLE_KEYS if re.fullmatch(r"\[+\w+\]+", name)),
    **_TABLE_KEYS,
}


@frozen
class Table:
    """One table of node.toml, with what an error needs in order to say where the table is."""

    file: Path
    data: Mapping[str, object]
    path: str = ""  # For example, "services[0].price".
    subject: str = ""  # For example, "service 'summarize'".

    def __contains__(self, key: str) -> bool:
        return key in self.data

    def error(self, key: str | None, cause: str) -> ConfigError:
        where = self.path if key is None else self._path_of(key)
        return ConfigError(self.file, f"{where} ({self.subject})" if self.subject else where, cause)

    def about(self, noun: str, key: str) -> "Table":
        """Return the same table, with errors that also quote its value of `key`, such as its id."""
        value = self.data.get(key)
        return evolve(self, subject=f"{noun} {show(value)}") if isinstance(value, str) else self

    def check_keys(self, kind: str) -> None:
        """Refuse any key that `KEYS[kind]` does not list."""
        for key in self.data:
            if key not in KEYS[kind]:
                raise self.error(key, f"unknown key; {_suggest(key, kind)}")

    def settings(self, record: type[AttrsInstance]) -> dict[str, Any]:
        """Parse the keys whose `Setting` in `record` has a parser, as arguments for `record`."""
        return {
            field.name: self.required(field.name, setting.parse, setting.hint)
            for field, setting in _settings_of(record)
            if setting.parse and (field.name in self.data or field.default is NOTHING)
        }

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
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise self.error(key, f"each entry must be headed [[{path}]], in double brackets")
        return [Table(self.file, entry, f"{path}[{index}]") for index, entry in enumerate(entries)]

    def _path_of(self, key: str) -> str:
        shown = key if re.fullmatch(r"[A-Za-z0-9_-]{1,80}", key) else show(key)
        return f"{self.path}.{shown}" if self.path else shown


def _suggest(key: str, kind: str) -> str:
    owners = [heading for heading, keys in KEYS.items() if heading and key in keys]
    # [[service]] is a typo for [[services]], although `service` is a key of [[market.agents]].
    if owners and f"{key}s" not in KEYS[kind]:
        return f"it belongs in {' or '.join(owners)}"
    import difflib  # Only a config with a mistake needs this module.

    nearest = difflib.get_close_matches(key[:80].lower(), KEYS[kind], n=1)
    if nearest:
        return f"did you mean `{nearest[0]}`?"
    return f"the keys here are {', '.join(KEYS[kind])}"
