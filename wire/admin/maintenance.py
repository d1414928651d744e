"""Reloading the config, and backing up and auditing the journal."""

from msgspec import Struct

from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, NoFields, Text
from tallynode.wire.admin.money import WalletBalance


class ReloadReply(Struct):
    """How many services and peers the config has after the reload."""

    services: int
    peers: int


class BackupRequest(AdminRequest):
    """`file` is the absolute path of a new file, which the daemon writes."""

    file: Text
    journal_only: bool = False  # Leaves the artifacts out.


class BackupReply(Struct):
    """The backup that was written, its size, and the number of artifacts in it.

    `missing` names the artifacts that were left out because their files are gone or damaged.
    """

    file: str
    bytes: int
    artifacts: int = 0
    missing: list[str] = []


class Audit(Struct, omit_defaults=True):
    """How many tasks and orders were checked against the invariants, and what was wrong.

    `wallet` has the balance of each token that the node holds for others, if there is one.
    """

    ok: bool
    tasks: int
    orders: int
    problems: list[str]
    wallet: list[WalletBalance] = []


RELOAD = Endpoint(
    "POST", "/v1/reload", NoFields, ReloadReply, "Apply all of node.toml, or none of it."
)
BACKUP = Endpoint(
    "POST", "/v1/backup", BackupRequest, BackupReply, "Copy the journal and its artifacts."
)
VERIFY = Endpoint("POST", "/v1/verify", NoFields, Audit, "Audit the whole journal.")
