"""[admin], [metrics] and the log's level."""

import grp

from tallynode.config import values
from tallynode.config.model import HostPort
from tallynode.config.table import Table

LOG_LEVELS = ("debug", "info", "warning", "error")
MAX_GROUP_ID = 2**32 - 2  # Fixed by Linux, where the next one means no group.


def read_group(root: Table) -> int | None:
    table = root.table("admin")
    table.check_keys("[admin]")
    return table.optional("read_group", _group_id)


def read_metrics_address(root: Table) -> HostPort | None:
    if "metrics" not in root:
        return None
    table = root.table("metrics")
    table.check_keys("[metrics]")
    hint = 'write an address such as "127.0.0.1:9750"'
    return table.required("listen", values.listen_address, hint)


def log_level(value: object) -> str:
    if (level := values.string(value).strip().lower()) not in LOG_LEVELS:
        raise ValueError(f"must be one of {', '.join(LOG_LEVELS)}, not {values.show(value)}")
    return level


def _group_id(value: object) -> int:
    if type(value) is not int:
        name = values.name(value)
        if not (name.isascii() and name.isdigit()):
            try:
                return grp.getgrnam(name).gr_gid
            except KeyError:
                raise ValueError(f"this host has no group named {values.show(name)}") from None
        value = int(name)
    return values.integer(0, MAX_GROUP_ID)(value)
