"""Signed statements of which entity owns a node id and what it serves."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from attrs import field, frozen

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import KEY_BYTES, Identity, node_id_of, verify
from tallynode.wire.transport.routing import ip_of

# Fixed by Net.
TTL_SECS = 300
MAX_HOPS = 15
MAX_BYTES = 8060  # This much fits in one packet beside a routing envelope and a hop count.
_SKEW_SECS = 30
# These follow the signature on the wire, and are signed in this order when present.
_OPTIONAL_SIGNED = (
    "reflex_addr",
    "allowed_nodes",
    "allowed_subnets",
    "allowed_groups",
    "owner_cert",
    "noise_pubkey",
    "rtc_bootstrap",
    "rtc_addr",
    "rtc_stun_addr",
)

# Chosen by us.
# The author is a tallynode, so other tallynodes must refuse an unsealed session in its name.
SEALS_TAG = "tally.seals@1"
PARTIAL_TAG = "tally.partial@1"  # Some of the author's metadata did not fit.
ADDRESS_KEY = "tally.address"  # This metadata key holds a host name, which `reflex_addr` cannot.
NAME_KEY = "tally.name"  # This metadata key holds the name that the author has given itself.
MAX_METADATA_BYTES = 4096
MAX_TTL_SECS = 3600


class _Capabilities(msgspec.Struct):
    tags: list[str] = []
    metadata: dict[str, str] = {}


class _Fields(msgspec.Struct):
    node_id: json_codec.U64
    entity_id: json_codec.Hex32
    version: json_codec.U64
    timestamp_ns: json_codec.U64
    ttl_secs: json_codec.U64
    capabilities: _Capabilities
    signature: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{128}\Z")] = ""
    hop_count: json_codec.U64 = 0


@frozen
class Announcement:
    """A node's statement about itself, whose signature has been checked."""

    node_id: int
    entity_id: bytes
    version: int
    ttl_secs: int
    tags: frozenset[str]
    timestamp_ns: int = field(default=0, eq=False)
    metadata: Mapping[str, str] = field(factory=dict, eq=False)
    noise_key: bytes | None = field(default=None, eq=False)
    address: str | None = field(default=None, eq=False)  # This is signed, but not validated.
    body: bytes = field(default=b"", eq=False, repr=False)  # The signed form, for forwarding.

    @property
    def seals(self) -> bool:
        return SEALS_TAG in self.tags

    def replaces(self, known: "Announcement") -> bool:
        """Return whether this announcement is newer than `known`.

        A tallynode's versions rise across restarts even if its clock does not. Net's versions start
        again with each process, so for Net the timestamp decides first.
        """
        if self.seals and known.seals:
            return self.version > known.version
        return (self.timestamp_ns, self.version) > (known.timestamp_ns, known.version)

    def age_secs(self, now_ns: int) -> float:
        """Estimate the age of a forwarded copy as Net does, allowing for clocks that differ."""
        return max(0.0, (now_ns - self.timestamp_ns) / 1e9 - _SKEW_SECS)


def service_tag(service: str) -> str:
    return f"nrpc:{service}"


def _core(fields: _Fields) -> dict[str, Any]:
    """Net verifies what it rebuilds from the parsed fields, not the bytes that it received."""
    return {
        "node_id": fields.node_id,
        "entity_id": fields.entity_id,
        "version": fields.version,
        "timestamp_ns": fields.timestamp_ns,
        "ttl_secs": fields.ttl_secs,
        "capabilities": {
            "tags": sorted(set(fields.capabilities.tags)),
            "metadata": dict(sorted(fields.capabilities.metadata.items())),
        },
    }


def _optional(members: dict[str, Any]) -> dict[str, Any]:
    return {key: members[key] for key in _OPTIONAL_SIGNED if members.get(key) not in (None, [])}


def encode(
    identity: Identity,
    version: int,
    timestamp_ns: int,
    tags: Iterable[str],
    metadata: Mapping[str, str] | None = None,
    **optional: object,
) -> bytes:
    entity = identity.entity_id.hex()
    capabilities = _Capabilities(list(tags), dict(metadata or {}))
    core = _core(_Fields(identity.node_id, entity, version, timestamp_ns, TTL_SECS, capabilities))
    rest = _optional(optional)
    signature = identity.sign(json_codec.encode(core | rest))
    return json_codec.encode(core | {"signature": signature.hex()} | rest)


def with_hops(body: bytes, hops: int) -> bytes:
    return body[:-1] + b',"hop_count":%d}' % hops if hops else body


def metadata_that_fits(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return the entries that fit in an announcement, preferring earlier entries."""
    kept, room = {}, MAX_METADATA_BYTES
    for key, value in metadata.items():
        if (size := len(json_codec.encode({key: value}))) <= room:
            kept[key] = value
            room -= size
    return kept


def socket_address(host: str, port: int) -> str | None:
    """Format an address as Net does when it verifies, or return None if Net cannot parse it."""
    if (ip := ip_of(host)) is None or "%" in host:
        return None
    return f"{ip}:{port}" if ip.version == 4 else f"[{ip}]:{port}"


def _noise_key(numbers: object) -> bytes | None:
    if numbers is None:
        return None
    key = json_codec.convert(numbers, list[Annotated[int, msgspec.Meta(ge=0, le=255)]])
    if len(key) != KEY_BYTES:
        raise Malformed("an announcement's Noise key has the wrong length")
    return bytes(key)


def read(event: bytes) -> tuple[Announcement, int]:
    """Verify an announcement. Return it with its hop count, which the signature does not cover."""
    members = json_codec.parse(event)
    fields = json_codec.convert(members, _Fields)
    entity = bytes.fromhex(fields.entity_id)
    if node_id_of(entity) != fields.node_id:
        raise Malformed("an announcement's node id is not its entity's")
    core, rest = _core(fields), _optional(members)
    if not verify(entity, json_codec.encode(core | rest), bytes.fromhex(fields.signature)):
        raise Malformed("an announcement's signature is missing or wrong")
    body = json_codec.encode(core | {"signature": fields.signature} | rest)
    if len(body) > MAX_BYTES:
        raise Malformed("an announcement is too long to pass on")
    metadata = fields.capabilities.metadata
    address = metadata.pop(ADDRESS_KEY, None) or rest.get("reflex_addr")
    return Announcement(
        fields.node_id,
        entity,
        fields.version,
        min(fields.ttl_secs, MAX_TTL_SECS),
        frozenset(fields.capabilities.tags),
        fields.timestamp_ns,
        metadata,
        _noise_key(rest.get("noise_pubkey")),
        address if isinstance(address, str) else None,
        body,
    ), fields.hop_count
