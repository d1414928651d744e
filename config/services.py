"""Reads [[services]]. Prices are read in `money.py`, and executors in `executors.py`."""

from collections.abc import Sequence

from attrs import evolve

from tallynode.config import environment, programs, sandbox, values
from tallynode.config.executors import read_executor
from tallynode.config.input_schema import schema_file
from tallynode.config.may_buy import read_may_buy
from tallynode.config.model import Audience, Peer, Service
from tallynode.config.money import Payments, read_prices, read_spend
from tallynode.config.sections import node_ids
from tallynode.config.table import Table
from tallynode.wire.trust import Trust

# Net sends a brief in one packet. This is the room in that packet for the prompt, the service id
# and the revision together.
BRIEF_TEXT_BYTES = 1178

MIN_DEFAULT_RESERVATIONS_PER_PEER = 16

_TRUST_LEVELS = {"claimed": Trust.CLAIMED, "proved": Trust.PROVED, "sealed": Trust.SEALED}


def read_services(root: Table, peers: Sequence[Peer], payments: Payments) -> tuple[Service, ...]:
    services = []
    seen: dict[tuple[str, str], str] = {}
    default_id = None
    for entry in root.tables("services"):
        table = entry.about("service", "id")
        service = _read_service(table, peers, payments)
        if "may_buy" in table:
            may_buy = read_may_buy(table, service, payments, read_spend(root, payments))
            service = evolve(service, may_buy=may_buy)
        first = seen.setdefault((service.id, service.revision), table.path)
        if first != table.path:
            raise table.error("revision", f"{first} has the same id and revision")
        if service.default:
            if service.price is not None:
                cause = "only a free service can be the default: tasks that name none cannot pay"
                raise table.error("default", cause)
            if default_id not in (None, service.id):
                raise table.error("default", f"service {default_id!r} is the default already")
            default_id = service.id
        services.append(service)
    return tuple(services)


def _read_service(table: Table, peers: Sequence[Peer], payments: Payments) -> Service:
    table.check_keys("[[services]]")
    settings = table.settings(Service)
    prices = read_prices(table, payments)
    base = table.file.parent
    directory = table.optional("directory", programs.directory(base)) or base
    executor, argv, worker = read_executor(table, directory)
    service = Service(
        **settings,
        price=prices[0] if prices else None,
        other_prices=prices[1:],
        executor=executor,
        argv=argv,
        worker=worker,
        directory=directory,
        preflight=table.optional("preflight", programs.argv(base, directory)),
        input_schema=table.optional("input_schema", schema_file(base)),
        writable=table.optional("writable", sandbox.writable(table.file)) or (),
        env=table.optional("env", environment.variables) or (),
        env_file=table.optional("env_file", environment.env_file(base)),
        audience=_read_audience(table, peers),
    )
    if worker and worker.typed and service.input_schema:
        raise table.error(None, "has both `typed` and `input_schema`; keep one")
    if prices and prices[0].metered and not ("function" in table or "worker" in table):
        cause = "can be metered only for a `function` or a `worker`, which can say what a task used"
        raise table.error("price", cause)
    if "max_slots_per_peer" not in table:
        # One slot is left for others, unless the operator lets one peer reserve them all.
        stated = service.max_reservations_per_peer if "max_reservations_per_peer" in table else 1
        service = evolve(service, max_slots_per_peer=max(stated, service.max_in_flight - 1))
    if "max_reservations_per_peer" not in table:
        per_peer = max(MIN_DEFAULT_RESERVATIONS_PER_PEER, service.max_in_flight // 2)
        service = evolve(service, max_reservations_per_peer=per_peer)
    return _with_prompt_limits(table, service)


def _with_prompt_limits(table: Table, service: Service) -> Service:
    ceiling = BRIEF_TEXT_BYTES - len(service.id.encode()) - len(service.revision.encode())
    if "max_prompt_bytes" not in table:
        return evolve(service, max_prompt_bytes=min(service.max_prompt_bytes, ceiling))
    if service.max_prompt_bytes > ceiling:
        raise table.error(
            "max_prompt_bytes",
            f"must be at most {ceiling}: Net sends a brief in one packet, which leaves "
            f"{BRIEF_TEXT_BYTES} bytes for the prompt, the service id and the revision. "
            "To limit the longer prompts that tallynodes can send, set max_long_prompt_bytes",
        )
    # An operator who limits prompts does not expect a long prompt to get around that limit.
    return service if "max_long_prompt_bytes" in table else evolve(service, max_long_prompt_bytes=0)


def _read_audience(table: Table, peers: Sequence[Peer]) -> Audience:
    allow = table.optional("allow", lambda value: node_ids(value, peers))
    min_trust = table.optional("min_trust", values.one_of(_TRUST_LEVELS))
    if min_trust is None:
        # Any member of the mesh can claim any node id, so a list without proof keeps nobody out.
        min_trust = Trust.CLAIMED if allow is None else Trust.PROVED
    deny = table.optional("deny", lambda value: node_ids(value, peers)) or frozenset()
    return Audience(allow=allow, deny=deny, min_trust=min_trust)
