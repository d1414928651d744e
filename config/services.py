"""[[services]]."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import fields

from tallynode.config import programs, values
from tallynode.config.access import read_audience
from tallynode.config.executors import read_executor
from tallynode.config.model import Peer, Service
from tallynode.config.money import Payments, read_prices
from tallynode.config.table import Table
from tallynode.wire import artifacts

# Fixed by Net: what is left of one packet for the prompt, the service id and the revision.
BRIEF_TEXT_BYTES = 1178

# Ours.
MAX_DESCRIPTION_BYTES = 2048
MIN_MEMORY_BYTES = 1 << 20
MAX_BOUND = 2**32 - 1
MIN_DEFAULT_RESERVATIONS_PER_PEER = 16

_DEFAULTS: Mapping[str, Any] = {field.name: field.default for field in fields(Service)}
_bound = values.integer(0, MAX_BOUND)

# Keys that stand alone, and whose defaults are those of `Service`.
_PLAIN_KEYS: Mapping[str, Callable[[object], Any]] = {
    "description": values.text(MAX_DESCRIPTION_BYTES),
    "default": values.boolean,
    "max_in_flight": _bound,
    "max_reservations_per_peer": _bound,
    "max_context_refs": _bound,
    "max_tags": _bound,
    "max_tag_bytes": _bound,
    "reservation_ttl_secs": values.seconds,
    "retention_secs": values.seconds,
    "timeout_secs": values.seconds,
    "max_output_bytes": values.integer(0, artifacts.MAX_BYTES, " of bytes"),
    "max_attachment_bytes": values.integer(0, artifacts.MAX_BYTES, " of bytes"),
    "max_long_prompt_bytes": values.integer(0, artifacts.MAX_PROMPT_BYTES, " of bytes"),
    "max_memory_bytes": values.integer(MIN_MEMORY_BYTES, 2**62, " of bytes"),
    "refund_on_failure": values.boolean,
    "interrupted_as_failed": values.boolean,
}


def read_services(root: Table, peers: Sequence[Peer], payments: Payments) -> tuple[Service, ...]:
    services = []
    seen: dict[tuple[str, str], str] = {}
    default_id = None
    for entry in root.tables("services"):
        table = entry.about("service", "id")
        service = _read_service(table, peers, payments)
        first = seen.setdefault((service.id, service.revision), table.path)
        if first != table.path:
            raise table.error("revision", f"{first} has the same id and revision")
        if service.default:
            if service.price is not None:
                cause = "only a free service can be the default: a brief that names none cannot pay"
                raise table.error("default", cause)
            if default_id not in (None, service.id):
                raise table.error("default", f"service {default_id!r} is the default already")
            default_id = service.id
        services.append(service)
    return tuple(services)


def _read_service(table: Table, peers: Sequence[Peer], payments: Payments) -> Service:
    table.check_keys("[[services]]")
    service_id = table.required("id", values.word)
    revision = table.required("revision", values.name, 'name this version, such as "r1"')
    prices = read_prices(table, payments)
    retention = table.required(
        "reservation_retention_secs",
        values.seconds,
        "it has no default: say how long a reservation is honoured, such as 604800 for a week",
    )
    plain = {key: table.required(key, parse) for key, parse in _PLAIN_KEYS.items() if key in table}
    in_flight = plain.get("max_in_flight", _DEFAULTS["max_in_flight"])
    plain.setdefault(
        "max_reservations_per_peer", max(MIN_DEFAULT_RESERVATIONS_PER_PEER, in_flight // 2)
    )
    if "max_prompt_bytes" in table:  # Who limits prompts means the long ones too.
        plain.setdefault("max_long_prompt_bytes", 0)
    base = table.file.parent
    directory = table.optional("directory", programs.directory(base)) or base
    executor, argv, worker = read_executor(table, directory)
    return Service(
        id=service_id,
        revision=revision,
        price=prices[0] if prices else None,
        other_prices=prices[1:],
        reservation_retention_secs=retention,
        max_prompt_bytes=_read_max_prompt_bytes(table, service_id, revision),
        executor=executor,
        argv=argv,
        worker=worker,
        directory=directory,
        preflight=table.optional("preflight", programs.argv(base, directory)),
        audience=read_audience(table, peers),
        **plain,
    )


def _read_max_prompt_bytes(table: Table, service_id: str, revision: str) -> int:
    ceiling = BRIEF_TEXT_BYTES - len(service_id.encode()) - len(revision.encode())
    wanted = table.optional("max_prompt_bytes", _bound)
    if wanted is None:
        default: int = _DEFAULTS["max_prompt_bytes"]
        return min(default, ceiling)
    if wanted > ceiling:
        raise table.error(
            "max_prompt_bytes",
            f"must be at most {ceiling}: Net sends a brief in one packet, which leaves "
            f"{BRIEF_TEXT_BYTES} bytes for the prompt, the service id and the revision. "
            "Longer prompts from tallynodes have max_long_prompt_bytes",
        )
    return wanted
