"""Reads [organisation], and the credential files that the table names."""

import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from tallynode.config import values
from tallynode.config.model import OrganisationSettings
from tallynode.config.table import Table
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.organisation import files
from tallynode.wire.organisation.authority import Authority, read_audience_key
from tallynode.wire.organisation.credentials import DispatcherGrant, Membership, Revocations

T = TypeVar("T")

MAX_FILE_BYTES = 16 << 20
MAX_BUNDLES = 1024
_IS_MEMBERS_ONLY = values.one_of({"members": True, "anyone": False})


def read_organisation(root: Table, identity: Identity) -> OrganisationSettings | None:
    """An expired or revoked credential is no error here, because the daemon must still start."""
    if "organisation" not in root:
        return None
    table = root.table("organisation")
    table.check_keys("[organisation]")
    node = root.file.parent
    hint = "name the directory that `net-mesh node adopt --authority-dir` wrote"
    directory = table.required("authority", partial(_authority_directory, node), hint)

    def adopted(name: str, parse: Callable[[bytes], T]) -> T:
        return table.required("authority", lambda _: _read(directory / name, parse))

    membership, skew_secs = adopted(files.MEMBERSHIP, files.read_membership)
    if membership.member != identity.entity_id:
        raise table.error(
            "authority",
            f"holds the certificate of the entity {membership.member.hex()}, "
            f"but this node is {identity.entity_id.hex()}",
        )
    own = membership.organisation
    revocations = adopted(
        files.REVOCATION_STATE, partial(files.read_revocation_state, organisation=own)
    )
    for bundle in table.optional("revocations", partial(_bundles, node, own)) or ():
        revocations = revocations.merged(bundle)
    return OrganisationSettings(
        directory=directory,
        authority=Authority(
            membership=membership,
            audience=adopted(files.AUDIENCE_KEY, partial(read_audience_key, organisation=own)),
            grant=table.optional("dispatcher_grant", partial(_grant, node, membership)),
            revocations=revocations,
            skew_secs=skew_secs,
        ),
        sells_only_to_members=table.optional("sell_to", _IS_MEMBERS_ONLY) is not False,
        buys_only_from_members=table.optional("buy_from", _IS_MEMBERS_ONLY) is True,
    )


def _read(path: Path, parse: Callable[[bytes], T]) -> T:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would wait for ever.
            raise ValueError(f"{str(path)!r} is not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise ValueError(f"{str(path)!r} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return parse(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{str(path)!r} cannot be read: {error.strerror}") from None
    except Malformed as error:
        raise ValueError(f"{str(path)!r} cannot be used: {error}") from None


def _authority_directory(node: Path, value: object) -> Path:
    directory = node / values.string(value)
    if node.resolve().is_relative_to(directory.resolve()):
        raise ValueError(
            'must be a directory of its own, such as "authority", because tasks cannot see into it'
        )
    return directory


def _grant(node: Path, membership: Membership, value: object) -> DispatcherGrant:
    grant = _read(node / values.string(value), files.read_dispatcher_grant)
    if (grant.organisation, grant.member) != (membership.organisation, membership.member):
        raise ValueError("is for another node, or is from another organisation")
    if grant.capability is not None:
        raise ValueError(
            "permits only one RPC service, and a purchase needs several; "
            "issue the grant with --any-capability"
        )
    return grant


def _bundles(node: Path, organisation: bytes, value: object) -> list[Revocations]:
    if not isinstance(value, list):
        raise ValueError('must be a list of files, such as ["floors.json"]')
    if len(value) > MAX_BUNDLES:
        raise ValueError(f"has more than {MAX_BUNDLES} files; issue one bundle with all the floors")
    parse = partial(files.read_bundle, organisation=organisation)
    return [_read(node / values.string(name), parse) for name in value]
