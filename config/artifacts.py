"""[artifacts]."""

from tallynode.config import values
from tallynode.config.model import ArtifactSettings
from tallynode.config.table import Table

_size = values.integer(0, 2**62, " of bytes")
_KEYS = {
    "max_bytes": _size,
    "max_bytes_per_peer": _size,
    "min_free_bytes": _size,
    "retention_secs": values.seconds,
}


def read_artifacts(root: Table) -> ArtifactSettings:
    table = root.table("artifacts")
    table.check_keys("[artifacts]")
    return ArtifactSettings(
        **{key: table.required(key, parse) for key, parse in _KEYS.items() if key in table}
    )
