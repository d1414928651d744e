"""The unit files in systemd/, with the path of one installation filled in."""

import re
import stat
import sys
from pathlib import Path

from tallynode.config.hosting import Hosting
from tallynode.node.support.errors import Refused

SHIPPED_PROGRAM = "/opt/tallynode/bin/tallynode"
# The units' ProtectHome= and PrivateTmp= hide these directories from the daemon and the runner.
HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")

_HERE = Path(__file__).resolve().parent
_READ_AND_ENTER = stat.S_IROTH | stat.S_IXOTH


def _shipped(name: str) -> str:
    in_wheel, in_checkout = _HERE / "shipped", _HERE.parents[1] / "systemd"
    return ((in_wheel if in_wheel.is_dir() else in_checkout) / name).read_text(encoding="utf-8")


def unit_files(hosting: Hosting, program: Path) -> dict[str, str]:
    """Return the text of each unit, by its file name. A named node uses the template units."""
    command = str(program).replace("%", "%%")
    if not command.isprintable() or set(command) & set("\"'\\$"):
        cause = "its path has a quote, a backslash, a dollar sign or a control character"
        raise Refused("bad_installation", f"systemd cannot run {str(program)!r}: {cause}")
    command = f'"{command}"' if " " in command else command
    at = "@" if hosting.name else ""
    names = (
        f"tallynode{at}.service",
        *(f"tallynode-runner{at}.{suffix}" for suffix in ("service", "socket")),
    )
    return {name: _shipped(name).replace(SHIPPED_PROGRAM, command) for name in names}


def sysusers_file(hosting: Hosting) -> str:
    """Return the file that declares the two users. A node's name is added to users and homes."""
    suffix = f"-{hosting.name}" if hosting.name else ""
    return re.sub(
        r"(?:^u |/var/lib/)\w+", rf"\g<0>{suffix}", _shipped("tallynode.sysusers"), flags=re.M
    )


def why_unreachable(program: Path) -> str | None:
    """Return why the units' users could not run this installation, or None if they could."""
    interpreter = Path(sys.executable)
    library = Path(re.__file__).parent
    for path in (program, interpreter, interpreter.resolve(), library, _HERE):
        if hidden := next((place for place in HIDDEN if path.is_relative_to(place)), None):
            return f"{path} is under {hidden}, which the units hide"
        for component in (*reversed(path.parents), path):
            needed = _READ_AND_ENTER if component == path else stat.S_IXOTH
            if component.stat().st_mode & needed != needed:
                return f"{component} is closed to other users"
    return None
