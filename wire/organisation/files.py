"""The JSON files that Net's command line writes. Each function takes one file's contents."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.json_codec import Hex32
from tallynode.wire.organisation import credentials
from tallynode.wire.organisation.authority import MAX_SKEW_SECS
from tallynode.wire.organisation.credentials import DispatcherGrant, Membership, Revocations

# `net-mesh node adopt` writes these three into the authority directory.
MEMBERSHIP = "owner-membership.json"
AUDIENCE_KEY = "owner-audience.key"
REVOCATION_STATE = "revocation-state.json"


class _MembershipFile(Struct):
    version: Literal[1]
    owner_cert: str
    verification_skew_secs: Annotated[int, Meta(ge=0, le=MAX_SKEW_SECS)] = 0


class _GrantFile(Struct):
    version: Literal[1]
    grant: str


class _BundleFile(Struct):
    version: Literal[1]
    bundle: str


class _Floor(Struct):
    org: Hex32
    member: Hex32
    floor: json_codec.U64


class _RevokedGrant(Struct):
    org: Hex32
    grant_id: Hex32


# An unknown key could hold a kind of revocation that we would otherwise fail to honour.
class _RevocationState(Struct, forbid_unknown_fields=True):
    version: Literal[1, 2]
    floors: list[_Floor]
    revoked_grants: list[_RevokedGrant] = []


def _from_hex(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        raise Malformed("the credential is not written in hex digits") from None


def read_membership(data: bytes) -> tuple[Membership, int]:
    """Return the node's certificate, and its tolerance in seconds for the dates of credentials."""
    file = json_codec.decode(data, _MembershipFile)
    return credentials.read_membership(_from_hex(file.owner_cert)), file.verification_skew_secs


def read_dispatcher_grant(data: bytes) -> DispatcherGrant:
    return credentials.read_dispatcher_grant(_from_hex(json_codec.decode(data, _GrantFile).grant))


def read_bundle(data: bytes, organisation: bytes) -> Revocations:
    bundle = _from_hex(json_codec.decode(data, _BundleFile).bundle)
    return credentials.read_bundle(bundle, organisation)


def read_revocation_state(data: bytes, organisation: bytes) -> Revocations:
    state, own = json_codec.decode(data, _RevocationState), organisation.hex()
    # If a member is listed twice, sorting makes the higher floor the one that is kept.
    floors = sorted((each.member, each.floor) for each in state.floors if each.org == own)
    return Revocations(
        {bytes.fromhex(member): floor for member, floor in floors},
        frozenset(bytes.fromhex(each.grant_id) for each in state.revoked_grants if each.org == own),
    )
