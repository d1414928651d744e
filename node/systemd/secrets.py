"""Keeping the node's secret files private.

Tasks may enter the node's directory, so only the files' modes stop a task from reading them.
"""

import logging
import os
import shlex
import stat
from collections.abc import Iterable
from pathlib import Path

from tallynode.config import layout
from tallynode.config.errors import ConfigError
from tallynode.config.keys import credential_for
from tallynode.config.model import Config
from tallynode.wire.organisation.files import AUDIENCE_KEY

log = logging.getLogger(__name__)

_GROUP_AND_OTHERS = 0o077


def secret_files(config_path: Path) -> list[Path]:
    """List the config, the journal and all keys, with any copies left by editors or `restore`."""
    names = (config_path.name, layout.IDENTITY_KEY, layout.MESH_KEY, layout.ROSTER, layout.JOURNAL)
    return [
        path
        for path in sorted(config_path.parent.iterdir())
        if (path.name.startswith(names) or path.suffix == ".key") and os.path.isfile(path)
    ]


def named_secrets(config: Config) -> list[Path]:
    """List the wallet's key, the facilitator's token and the organisation's audience key.

    A systemd credential is left out.
    """
    wallet, facilitator = config.wallet, config.facilitator
    named = [wallet.key_file if wallet else None, facilitator.token_file if facilitator else None]
    if config.organisation:
        named.append(config.organisation.directory / AUDIENCE_KEY)
    return [path for path in named if path and path != credential_for(path)]


def close_secrets(config_path: Path, more: Iterable[Path] = ()) -> None:
    """Remove other users' access to each secret file. Raises ConfigError if that fails."""
    for path in (*secret_files(config_path), *more):
        try:
            mode = stat.S_IMODE(path.stat().st_mode)
            if mode & _GROUP_AND_OTHERS:
                path.chmod(mode & ~_GROUP_AND_OTHERS)
                log.warning("%r had mode %o; it is now closed to tasks", str(path), mode)
        except FileNotFoundError:  # An editor's temporary file may be gone already.
            continue
        except OSError:
            name, directory = shlex.quote(str(path)), shlex.quote(str(path.parent))
            fix = f"sudo chown --reference={directory} {name} && sudo chmod 600 {name}"
            raise ConfigError(path, None, f"is open to other users; close it:  {fix}") from None
