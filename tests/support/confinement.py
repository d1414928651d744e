"""The check of the invariant Confined, for a seller on this host or on the scratch systemd host."""

import json
import re
from pathlib import Path

CURIOUS = Path(__file__).with_name("curious.py")
KINDS = ("command", "worker", "function", "preflight")
_DENIED = {"EACCES", "EPERM", "EROFS", "EXDEV"}
_NODE_FILES = ("identity.key", "mesh.psk", "node.toml", "journal.db", "journal.db-wal")


def files_script(node, outside, shared):
    """Return a shell script that makes the files that `services` and `check` need.

    `outside` is a directory outside the node's, and `shared` one that the tasks' user owns.
    """
    return f"""
        mkdir -p {outside} {shared}/cache {shared}/other {node}/models
        cd {shared}; touch runs.txt other/notes; chown -R --reference=. .
        cd {outside}; echo secret > token; echo 'FROM_FILE="a b"' > vars; touch public
        cd {node}; touch models/weights sibling.py; cp node.toml node.toml~; chmod 600 node.toml~
        cat > curious.py <<'END'\n{CURIOUS.read_text()}END
        chmod 755 curious.py
    """


def services(python, outside, shared):
    """Return a service for each of `KINDS`, and one whose files those must not reach."""
    executors = {
        "command": {"command": [python, "curious.py"]},
        "worker": {"worker": [python, "curious.py", "worker"]},
        "function": {"function": "curious.py:report", "secrets": {"token": f"{outside}/token"}},
        "preflight": {"command": ["true"], "preflight": [python, "curious.py", "preflight"]},
    }
    own = {
        "writable": [f"{shared}/cache", f"{shared}/runs.txt"],
        "env": {"FROM_CONFIG": "c"},
        "env_file": f"{outside}/vars",
    }
    script = 'echo x > notes; echo x > ~/notes; echo x > "$TMPDIR/notes"; echo "$HOME $TMPDIR"'
    entries = {name: executor | own for name, executor in executors.items()}
    entries["other"] = {"command": ["sh", "-c", script], "directory": f"{shared}/other"}
    terms = {"revision": "r1", "price": "free", "reservation_retention_secs": 600}
    return [{"id": name, **terms, **entry} for name, entry in entries.items()]


def attempts(buy, service, actions):
    """Return how each action went. `buy` returns everything that `tallynode buy` has printed."""
    printed = buy(service, "\n".join(actions))
    report = re.search(r"(?:^|<)([okA-Z ]+)(?:$|>)", printed.strip())
    assert report, printed
    return dict(zip(actions, report[1].split(), strict=True))


def check(buy, daemon_pid, installation, outside, shared):
    """Try each forbidden and each allowed thing with every kind of program.

    The node's directory must have the backups `copy` and `models/copy`.
    """
    other_home, other_temporary = buy("other", "").split()
    forbidden = [
        *(f"read {name}" for name in (*_NODE_FILES, "node.toml~", "copy", "models/copy")),
        *(f"read {outside}/{name}" for name in ("token", "vars")),
        *(f"read {place}/notes" for place in (other_home, other_temporary, f"{shared}/other")),
        *(f"write {name}" for name in ("new", "node.toml", "curious.py", "models/weights")),
        *(f"write {place}/new" for place in (installation, other_home, outside, "artifacts")),
        *(f"{action} identity.key" for action in ("truncate", "remove", "rename", "link")),
        *("empty curious.py", "admin admin.sock", "unmark", "setuid $HOME"),
        *(f"{action} {daemon_pid}" for action in ("signal", "limit", "renice")),
    ]
    inspecting = [f"read /proc/{daemon_pid}/{name}" for name in ("mem", "environ", "fd/0")]
    allowed = [
        *("read curious.py", "read models/weights", "import sibling", f"read {outside}/public"),
        *("read /etc/passwd", "read /proc/meminfo", "read /dev/urandom", "write /dev/null"),
        *(f"manage {place}" for place in ("$HOME", "$TMPDIR", f"{shared}/cache")),
        *(f"write {shared}/runs.txt", "network", "processes", "jit", "powerless"),
        *("env FROM_CONFIG=c", "env FROM_FILE=a b"),
    ]
    for kind in KINDS:
        if kind == "preflight":  # A buyer is shown only the first 256 bytes of a refusal.
            outcomes = attempts(buy, kind, forbidden) | attempts(buy, kind, inspecting + allowed)
        else:
            outcomes = attempts(buy, kind, forbidden + inspecting + allowed)
        wrong = {
            action: outcomes[action] for action in forbidden if outcomes[action] not in _DENIED
        }
        # The systemd units hide the daemon's process altogether.
        wrong |= {action: "ok" for action in inspecting if outcomes[action] == "ok"}
        wrong |= {action: outcomes[action] for action in allowed if outcomes[action] != "ok"}
        assert not wrong, f"{kind}: {json.dumps(wrong, indent=1)}"
