"""The names of the users, the unit and the directory of a node that runs under systemd."""

import re
from pathlib import Path

from attrs import frozen

STATE = Path("/var/lib")
TASK_USER = "tallytask"
# A user's name has at most 31 characters, and "tallynode-" takes ten.
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,20}")


@frozen
class Hosting:
    """One node that was installed with the shipped systemd units."""

    name: str | None = None  # None means the host's main node.

    @classmethod
    def of(cls, directory: Path) -> "Hosting | None":
        """Return the installed node that has this directory, or None for any other directory."""
        match = re.fullmatch(f"tallynode(?:-({NAME.pattern}))?", directory.name)
        return cls(match[1]) if match and directory.parent == STATE else None

    @property
    def user(self) -> str:
        return f"tallynode-{self.name}" if self.name else "tallynode"

    @property
    def task_user(self) -> str:
        return f"{TASK_USER}-{self.name}" if self.name else TASK_USER

    @property
    def unit(self) -> str:
        return f"tallynode@{self.name}.service" if self.name else "tallynode.service"

    @property
    def directory(self) -> Path:
        return STATE / self.user

    @property
    def credentials(self) -> Path:
        """The directory in which systemd keeps the credentials while the unit runs."""
        return Path("/run/credentials", self.unit)
