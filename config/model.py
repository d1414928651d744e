"""A node's settings, after they have been validated.

A field that is annotated with `Setting` is a key of node.toml with the same name. The list of known
keys (`table.KEYS`) is derived from these annotations. To add a key:

- If the value can be checked on its own, add one field with `Setting(parser)`. The field's default
  is the key's default, and a field without a default is a required key.
- If the value depends on other keys or on the node's directory, add a field with `Setting()`, and
  parse the key in the function that reads its table, such as `services.read_services`.
"""

from ipaddress import IPv4Network, IPv6Network
from pathlib import Path
from typing import Annotated, Literal

from attrs import Factory, field, frozen
from msgspec import Struct

from tallynode.config import values
from tallynode.config.tokens import Assets
from tallynode.config.values import Setting
from tallynode.wire import artifacts
from tallynode.wire.a2a.queue import MAX_WAIT_SECS
from tallynode.wire.admin.market_requests import MAX_WORK_SECS
from tallynode.wire.identity import Identity
from tallynode.wire.organisation.authority import Authority
from tallynode.wire.trust import Trust

RELAY_BYTES_PER_SEC = 8 << 20
REFUND_UNRESOLVED_AFTER_SECS = 86400
MAX_DESCRIPTION_BYTES = 2048
MIN_MEMORY_BYTES = 1 << 20
MAX_PAYWALL_WAIT_SECS = 120

# The policy that decides when a session that has not proved its node id may still act on the tasks
# of that node id.
Unproved = Literal["address", "address_or_peer", "refuse"]
Networks = tuple[IPv4Network | IPv6Network, ...]
ANYWHERE: Networks = (IPv4Network("0.0.0.0/0"), IPv6Network("::/0"))
LOOPBACK: Networks = (IPv4Network("127.0.0.0/8"), IPv6Network("::1/128"))

_Flag = Annotated[bool, Setting(values.boolean)]
_Count = Annotated[int, Setting(values.count)]
_Seconds = Annotated[int, Setting(values.seconds)]
_Bytes = Annotated[int, Setting(values.byte_count(2**62))]
_ArtifactBytes = Annotated[int, Setting(values.byte_count(artifacts.MAX_BYTES))]


@frozen
class HostPort:
    """A network address."""

    host: str  # A name or an IP address, without brackets.
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@frozen
class Peer:
    """An entry of [[peers]]. A peer that has an address also has a Noise key, and is dialed."""

    name: Annotated[str, Setting(values.peer_name)]
    node_id: Annotated[int, Setting(values.node_id, "`tallynode id` on the peer prints it")]
    address: Annotated[HostPort | None, Setting()] = None
    noise_public_key: Annotated[bytes | None, Setting(values.public_key)] = None
    # True if the peer is known to be a tallynode. Even its first link must then be sealed.
    sealed: _Flag = False
    # Besides `address`, the peer may use its tasks from these networks without an identity proof.
    calls_from: Annotated[Networks, Setting()] = ()


@frozen
class Price:
    """One price of a service, in the atomic units of an asset."""

    network: Annotated[str, Setting()]
    asset: Annotated[str, Setting()]
    amount: Annotated[int, Setting()]
    pay_to: Annotated[str | None, Setting()] = None
    extra: tuple[tuple[str, str | int], ...] = ()  # The asset's `Asset.extra`.
    per_kib: Annotated[int, Setting()] = 0  # This is added for each started KiB of input.
    metered: Annotated[bool, Setting()] = False  # The price is a ceiling.


PREPAY_IDLE_SECS = 86_400
MAX_PREPAY_IDLE_SECS = 14 * 86_400


@frozen
class SpendLimit:
    """An entry of [[spend]]: how much of one asset this node may pay, in atomic units."""

    network: Annotated[str, Setting()]
    asset: Annotated[str, Setting()]
    max_per_task: Annotated[int, Setting()]
    max_per_day: Annotated[int, Setting()]
    max_per_provider_per_day: Annotated[int | None, Setting()] = None
    # A purchase that costs more than this waits for the operator's approval.
    approve_above: Annotated[int | None, Setting()] = None
    # The most that is kept on account at each tallynode in [[peers]]. With 0, nothing is.
    prepay: Annotated[int, Setting()] = 0
    # A balance that has not been used for this long is withdrawn.
    prepay_idle_secs: Annotated[int, Setting()] = PREPAY_IDLE_SECS


@frozen
class FacilitatorAuth:
    """The API key with which this node signs a token for each request to a hosted facilitator."""

    kind: Literal["cdp", "payai"]
    key_id: str
    algorithm: str  # The JWT algorithm, which follows from the type of the key.
    key: bytes = field(repr=False)  # The private key in PEM.


@frozen
class FacilitatorSettings:
    """The x402 facilitator that verifies and settles this node's payments."""

    url: str = field(repr=False)
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None  # The file that holds the token, or else the key of `auth`.
    auth: FacilitatorAuth | None = None


@frozen(kw_only=True)
class WalletSettings:
    """The node's wallet: either a key, or a signer command with the address that it signs for."""

    key: bytes | None = field(default=None, repr=False)
    key_file: Path | None = None
    signer: tuple[str, ...] | None = None
    address: str | None = None


@frozen
class Audience:
    """The requesters from which a service accepts tasks."""

    # The allowed node ids. None allows every node.
    allow: Annotated[frozenset[int] | None, Setting()] = None
    min_trust: Annotated[Trust, Setting()] = Trust.CLAIMED
    deny: Annotated[frozenset[int], Setting()] = frozenset()  # This overrides `allow`.


class MayBuy(Struct, frozen=True):
    """What the tasks of a service may buy. The journal stores this record, as it does the next."""

    services: tuple[str, ...]
    network: str
    asset: str
    budget: str  # For one task. Both amounts are in atomic units, as decimal text.
    max_refunded_per_day: str  # For all of the service's tasks that end refunded.


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """How the worker processes of a service are run.

    The journal stores this record with each revision of a service. Its field names are therefore
    part of the journal's format, and a new field needs a default.
    """

    # The worker that ships with tallynode, if the service uses one. `argv[1]` is its argument.
    builtin: Literal["function", "a2a", "temporal"] | None = None
    processes: int = 1
    concurrency: int | None = None
    reattach: bool = False
    health: bool = False
    typed: bool = False  # The parameters of the function are the service's input.
    secrets: tuple[tuple[str, str], ...] = ()  # Each secret's name and the path of its file.


@frozen(kw_only=True)
class Service:
    """An entry of [[services]]: one revision of a service that this node sells."""

    id: Annotated[str, Setting(values.word)]
    revision: Annotated[str, Setting(values.name, 'name this version, such as "r1"')]
    price: Annotated[Price | None, Setting()]  # None means that the service is free.
    other_prices: tuple[Price, ...] = ()  # A requester may pay any one of these instead.
    executor: Literal["command", "worker"]
    argv: tuple[str, ...]
    directory: Annotated[Path, Setting()]
    reservation_retention_secs: Annotated[
        int,
        Setting(
            values.seconds,
            "it has no default: say how long a reservation is honoured, such as 604800 for a week",
        ),
    ]
    worker: WorkerSettings | None = None
    description: Annotated[str | None, Setting(values.text(MAX_DESCRIPTION_BYTES))] = None
    preflight: Annotated[tuple[str, ...] | None, Setting()] = None
    input_schema: Annotated[str | None, Setting()] = None  # The schema itself, as JSON.
    sandbox: _Flag = True
    writable: Annotated[tuple[Path, ...], Setting()] = ()
    env: Annotated[tuple[tuple[str, str], ...], Setting()] = field(default=(), repr=False)
    env_file: Annotated[Path | None, Setting()] = None
    may_buy: Annotated[MayBuy | None, Setting()] = None
    audience: Audience = Audience()
    default: _Flag = False  # True for the service that runs the tasks that name no service.
    max_in_flight: _Count = 64
    max_reservations_per_peer: _Count = 32
    # This counts reservations and running tasks together. `services.py` derives the default.
    max_slots_per_peer: Annotated[int | None, Setting(values.count)] = None
    max_prompt_bytes: _Count = 1024
    max_context_refs: _Count = 8
    max_tags: _Count = 8
    max_tag_bytes: _Count = 64
    reservation_ttl_secs: _Seconds = 600
    retention_secs: _Seconds = 86400
    timeout_secs: _Seconds = 600
    max_output_bytes: _ArtifactBytes = 1 << 20
    max_attachment_bytes: _ArtifactBytes = 1 << 30
    max_long_prompt_bytes: Annotated[
        int, Setting(values.byte_count(artifacts.MAX_PROMPT_BYTES))
    ] = 4 << 20
    max_memory_bytes: Annotated[
        int | None, Setting(values.integer(MIN_MEMORY_BYTES, 2**62, " of bytes"))
    ] = None
    refund_on_failure: _Flag = True
    refund_unresolved_after_secs: _Seconds = REFUND_UNRESOLVED_AFTER_SECS
    # The limits on refunded running time. None chooses a limit that suits `timeout_secs`.
    max_refunded_secs: Annotated[int | None, Setting(values.seconds)] = None
    max_refunded_secs_per_peer: Annotated[int | None, Setting(values.seconds)] = None
    # Requesters older than Net 0.37 do not know the state `interrupted`.
    interrupted_as_failed: _Flag = False

    @property
    def prices(self) -> tuple[Price, ...]:
        return (self.price, *self.other_prices) if self.price else ()


@frozen
class Agent:
    """An entry of [[market.agents]]: a market profile whose work one of the services does."""

    profile: Annotated[str, Setting()]
    service: Annotated[str, Setting()]


@frozen
class RemoteAgent:
    """An entry of [[remote_agents]]: an agent whose profile is at the market of a peer."""

    at: Annotated[int, Setting()]  # The node id of the market's host.
    profile: Annotated[str, Setting()]
    service: Annotated[str, Setting()]
    # The agent applies to each listing that has all the words of one of these searches.
    apply_to: Annotated[tuple[str, ...], Setting()] = ()


@frozen(kw_only=True)
class MarketSettings:
    """The [market] table."""

    # `network` and `asset` are set together. Without them, balances are credits of no value.
    network: Annotated[str | None, Setting()] = None
    asset: Annotated[str | None, Setting()] = None
    review_secs: Annotated[int | None, Setting(values.seconds)] = None
    # The time allowed for work, unless a hire or a listing names another.
    work_secs: Annotated[int, Setting(values.integer(1, MAX_WORK_SECS, " of seconds"))] = 604_800
    file_retention_secs: _Seconds = 30 * 86400  # How long a task's files outlast the task.
    min_payout: Annotated[int, Setting()] = 1  # The smallest withdrawal in a real token.
    agents: Annotated[tuple[Agent, ...], Setting()] = ()


@frozen(kw_only=True)
class PaywallSettings:
    """The [paywall] table: the services that are sold over HTTP, and the limits on clients."""

    listen: Annotated[HostPort, Setting()]
    services: Annotated[tuple[str, ...], Setting()]
    public_url: Annotated[str | None, Setting()] = None
    # A request from one of these networks names its client in X-Forwarded-For.
    proxies: Annotated[Networks, Setting()] = LOOPBACK
    # This is below the 5 s after which httpx, and thus the official x402 client, gives up.
    wait_secs: Annotated[int, Setting(values.integer(0, MAX_PAYWALL_WAIT_SECS, " of seconds"))] = 4
    max_input_bytes: Annotated[int, Setting(values.byte_count(artifacts.MAX_PROMPT_BYTES))] = (
        1 << 20
    )
    requests_per_sec: Annotated[int, Setting(values.integer(1, 1_000_000))] = 50
    max_requests_per_client: Annotated[int, Setting(values.integer(1, 1_000_000))] = 64


@frozen(kw_only=True)
class ArtifactSettings:
    """The [artifacts] table: the limits of the artifact store."""

    max_bytes: _Bytes = 32 << 30
    max_bytes_per_peer: _Bytes = 8 << 30
    min_free_bytes: _Bytes = 256 << 20
    retention_secs: _Seconds = 86400
    result_retention_secs: _Seconds = 30 * 86400  # How long a bought result is kept.


@frozen(kw_only=True)
class OrganisationSettings:
    """The [organisation] table, with the contents of the files that the table names."""

    directory: Path  # The authority directory, which holds a secret.
    authority: Authority
    sells_only_to_members: bool = True
    buys_only_from_members: bool = False


@frozen(kw_only=True)
class Config:
    """All of a node's settings and keys. The fields that have a `Setting` come from [node]."""

    path: Path  # The absolute path of node.toml.
    identity: Identity
    psk: bytes = field(repr=False)  # The mesh key when the config was loaded.
    listen: Annotated[HostPort, Setting()]
    name: Annotated[str | None, Setting(values.name)] = None  # The name that the node announces.
    advertise: Annotated[HostPort | None, Setting()] = None
    relay_bytes_per_sec: Annotated[int, Setting(values.byte_count(1 << 40))] = RELAY_BYTES_PER_SEC
    on_unresolved: Annotated[tuple[str, ...] | None, Setting()] = None
    # None means that a stop waits for each task until the task's own timeout.
    stop_timeout_secs: Annotated[int | None, Setting(values.integer(0, 86_400, " of seconds"))] = (
        None
    )
    # A purchase is given up after waiting this long for a slot. None means no limit.
    max_wait_secs: Annotated[
        int | None, Setting(values.integer(0, MAX_WAIT_SECS, " of seconds"))
    ] = None
    log_level: Annotated[str, Setting(values.log_level)] = "info"
    read_group: int | None = None  # The id of the group that may read the admin socket.
    metrics_listen: HostPort | None = None
    console_listen: HostPort | None = None  # This is always a loopback address.
    peers: tuple[Peer, ...] = ()
    unproved: Unproved = "address"
    organisation: OrganisationSettings | None = None
    settlement: Literal["mock", "x402"] | None = None
    accept_prepaid: bool = True
    facilitator: FacilitatorSettings | None = None
    wallet: WalletSettings | None = None
    assets: Assets = Factory(Assets)
    spend: tuple[SpendLimit, ...] = ()
    denied_providers: frozenset[int] = frozenset()  # This is `deny` in [buying].
    services: tuple[Service, ...] = ()
    artifacts: ArtifactSettings = ArtifactSettings()
    market: MarketSettings | None = None
    paywall: PaywallSettings | None = None
    remote_agents: tuple[RemoteAgent, ...] = ()

    @property
    def directory(self) -> Path:
        return self.path.parent
