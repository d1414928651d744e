"""Reads a service's executor: a command, a worker, a function, an A2A agent or a workflow."""

import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec.structs import replace

from tallynode.config import programs, values
from tallynode.config.addresses import MAX_URL_BYTES, is_loopback, remote_address
from tallynode.config.errors import ConfigError, how_to_install
from tallynode.config.files import read_text
from tallynode.config.keys import credential_for
from tallynode.config.model import WorkerSettings
from tallynode.config.table import Table
from tallynode.config.values import show

MAX_PROCESSES = 256
MAX_CONCURRENCY = 1 << 20
MAX_SECRETS = 16
MAX_SECRET_BYTES = 1 << 19  # This is enough for a whole bundle of certificates.
MAX_TEMPORAL_NAME_BYTES = 1000  # This is Temporal's default limit.

_KINDS = ("command", "worker", "function", "a2a", "temporal")
# The keys that only some kinds of executor take.
_ONLY_FOR = {
    "processes": _KINDS[1:],
    "concurrency": ("worker", "function"),
    "python": ("function",),
    "typed": ("function",),
    "secrets": ("worker", "function"),
    "reattach": ("worker",),
    "health": ("worker",),
}

# The `executor`, `argv` and `worker` fields of a `Service`.
_Executor = tuple[Literal["command", "worker"], tuple[str, ...], WorkerSettings | None]
Secrets = tuple[tuple[str, str], ...]


def read_executor(table: Table, directory: Path) -> _Executor:
    kind, base = _read_kind(table), table.file.parent
    if kind == "command":
        return "command", table.required(kind, programs.argv(base, directory)), None
    options = WorkerSettings(
        processes=table.optional("processes", values.integer(1, MAX_PROCESSES)) or 1,
        concurrency=table.optional("concurrency", values.integer(1, MAX_CONCURRENCY)),
        reattach=bool(table.optional("reattach", values.boolean)),
        health=bool(table.optional("health", values.boolean)),
        typed=bool(table.optional("typed", values.boolean)),
        secrets=_read_secrets(table),
    )
    if kind == "worker":
        argv = table.required(kind, programs.argv(base, directory))
        return "worker", argv, None if options == WorkerSettings() else options
    if kind == "function":
        locate = programs.argv(base, directory)
        python = table.optional("python", lambda value: locate([values.string(value)]))
        argv = (*(python or [sys.executable]), table.required(kind, _function(base)))
        return "worker", argv, replace(options, builtin="function")
    if kind == "a2a":
        _require_extra(table, "a2a", "a2a")
        settings, secrets = _read_a2a(
            _inner_table(table, kind, '{ url = "https://agent.example" }')
        )
        options = replace(options, builtin="a2a")
    else:
        _require_extra(table, "temporal", "temporalio")
        example = '{ workflow = "Summarize", task_queue = "work" }'
        settings, secrets = _read_temporal(_inner_table(table, kind, example))
        options = replace(options, builtin="temporal")
    options = replace(options, reattach=True, health=True, secrets=secrets)
    return "worker", (sys.executable, json.dumps(settings)), options


def locate_secret(path: Path) -> Path:
    """Return the systemd credential that has the file's name, or else the file.

    Raises ConfigError.
    """
    if credential := credential_for(path):
        return credential
    if not os.path.lexists(path):
        raise ConfigError(path, None, "does not exist, and no systemd credential has its name")
    return path


def read_secret(path: Path) -> str:
    """Read a secret without the blank space around it. Raises ConfigError."""
    path = locate_secret(path)
    if not (text := read_text(path, MAX_SECRET_BYTES).strip()):
        raise ConfigError(path, None, "is empty")
    return text


def _read_kind(table: Table) -> str:
    kinds = [kind for kind in _KINDS if kind in table]
    if len(kinds) > 1:
        raise table.error(None, f"has both `{kinds[0]}` and `{kinds[1]}`; keep exactly one")
    if not kinds:
        others = "`worker`, `function`, `a2a` or `temporal`"
        raise table.error(None, f'needs an executor: command = ["./run.sh"], or {others}')
    for key, allowed_kinds in _ONLY_FOR.items():
        if key in table and kinds[0] not in allowed_kinds:
            wanted = " or ".join(f"`{kind}`" for kind in allowed_kinds)
            raise table.error(key, f"goes with {wanted}, not with `{kinds[0]}`")
    return kinds[0]


def _require_extra(table: Table, extra: str, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise table.error(extra, f"needs an extra that is missing; {how_to_install(extra)}")


def _inner_table(table: Table, key: str, example: str) -> Table:
    if not isinstance(table.data[key], dict):
        raise table.error(key, f"must be a table, such as {example}")
    inner = table.table(key)
    inner.check_keys(f"a service's {key}")
    return inner


def _function(base: Path) -> Callable[[object], str]:
    def parse(value: object) -> str:
        module, _, name = values.string(value).rpartition(":")
        is_file = module.endswith(".py")
        if not name.isidentifier() or not (
            is_file or all(map(str.isidentifier, module.split(".")))
        ):
            forms = '"agent.py:answer" or "package.module:answer"'
            raise ValueError(f"must be like {forms}, not {show(value)}")
        return f"{programs.readable(base, module)}:{name}" if is_file else f"{module}:{name}"

    return parse


def _secret_file(table: Table, key: str, *, one_line: bool = False) -> str:
    def parse(value: object) -> str:
        path = table.file.parent / values.string(value)
        try:
            secret = read_secret(path)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        if one_line and not (secret.isascii() and secret.isprintable()):
            raise ValueError(f"{str(path)!r} must hold the key alone, as one line of ASCII")
        return str(path)

    return table.required(key, parse)


def _read_secrets(table: Table) -> Secrets:
    if not isinstance(table.data.get("secrets", {}), dict):
        raise table.error("secrets", 'must be a table of files, such as { openai = "openai.key" }')
    secrets = table.table("secrets")
    if len(secrets.data) > MAX_SECRETS:
        raise table.error("secrets", f"may name at most {MAX_SECRETS} files")
    return tuple((name, _secret_file(secrets, name)) for name in secrets.data)


def _named_files(table: Table, *names: str) -> dict[str, str]:
    return {
        name: _secret_file(table, f"{name}_file", one_line=name in ("token", "api_key"))
        for name in names
        if f"{name}_file" in table
    }


def _agent_url(value: object) -> str:
    """Parse an A2A agent's URL. No error quotes the URL, because it may hold a password."""
    url = values.text(MAX_URL_BYTES)(value).strip()
    try:
        parts = urlsplit(url)
        is_web = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_web = False
    if not is_web or not url.isprintable() or " " in url:
        raise ValueError('must be an http or https URL, such as "https://agent.example"')
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("must have no user, password, query or fragment; a key goes in token_file")
    return url


def _header(value: object) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", values.string(value)):
        raise ValueError(f'must be the name of a header, such as "X-API-Key", not {show(value)}')
    return values.string(value)


def _read_a2a(table: Table) -> tuple[dict[str, Any], Secrets]:
    url = table.required("url", _agent_url)
    files = _named_files(table, "token", "ca")
    parts = urlsplit(url)
    if "token" in files and parts.scheme == "http" and not is_loopback(parts.hostname):
        raise table.error("url", "must be https: over http the token would travel in clear")
    if "token_header" in table and "token" not in files:
        raise table.error("token_file", "is missing; `token_header` needs it")
    settings = {"url": url, "token_header": table.optional("token_header", _header)}
    return settings, tuple(files.items())


def _temporal_name(value: object) -> str:
    name = values.text(MAX_TEMPORAL_NAME_BYTES)(value)
    if not name or name != name.strip() or not name.isprintable():
        raise ValueError(f"must be a name with no blank space around it, not {show(name)}")
    return name


def _read_temporal(table: Table) -> tuple[dict[str, Any], Secrets]:
    server = table.optional("server", remote_address)
    files = _named_files(table, "api_key", "ca", "cert", "key")
    if ("cert" in files) != ("key" in files):
        missing = "key_file" if "cert" in files else "cert_file"
        raise table.error(missing, "is missing; a client certificate needs both of its files")
    tls = table.optional("tls", values.boolean)
    if tls is False and files.keys() - {"api_key"}:
        raise table.error("tls", "must be true when a certificate is given")
    if tls is False and files and server and not is_loopback(server.host):
        raise table.error("tls", "must be true: without it the API key would travel in clear")
    settings = {
        "server": str(server or "127.0.0.1:7233"),
        "namespace": table.optional("namespace", _temporal_name) or "default",
        "workflow": table.required("workflow", _temporal_name),
        "task_queue": table.required("task_queue", _temporal_name),
        "tls": bool(files) if tls is None else tls,
        "needs_pollers": table.optional("needs_pollers", values.boolean) is not False,
    }
    return settings, tuple(files.items())
