"""Taking an invitation: what changes in a node's directory, and when that is refused."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from attrs import frozen

from tallynode.config import layout
from tallynode.config.edit import ConfigEditor
from tallynode.config.files import replace_file
from tallynode.config.invitation import Invitation
from tallynode.config.keys import load_identity
from tallynode.config.load import load
from tallynode.config.model import Config, HostPort
from tallynode.journal import admissions, orders
from tallynode.journal.errors import JournalLocked
from tallynode.journal.writer import offline_snapshot
from tallynode.node.cli.doctor.links import cannot_dial, is_loopback
from tallynode.node.cli.local import DEFAULT_LISTEN
from tallynode.node.support.errors import Refused


@frozen
class Joined:
    config: Config  # As it is now.
    name: str
    changed: bool
    old_mesh_key: Path | None
    new_listen: HostPort | None


def join(config_path: Path, invitation: Invitation, name: str | None) -> Joined:
    directory = config_path.parent
    if load_identity(directory).node_id == invitation.node_id:
        raise _refused("own_invitation", "this node made the invitation; give it to another node")
    with _one_at_a_time(directory), ExitStack() as stack:
        config, text = load(config_path), ConfigEditor(config_path)
        name = _add_peer(config, text, invitation, name)
        is_other_mesh = config.psk != invitation.psk
        if is_other_mesh:
            stack.enter_context(_unattached(config))
        listen = _listen_for(config, invitation.address) if is_other_mesh else None
        if listen is not None:
            text.set_listen(str(listen))
        # The key comes first: with the peer and without the key, a second try would be refused.
        old_key = _take_key(directory, invitation.psk) if is_other_mesh else None
        text.save()
        now = load(config_path)
    return Joined(now, name, now != config, old_key, listen)


def _refused(code: str, *lines: str) -> Refused:
    return Refused(code, "\n".join([lines[0], "Nothing was changed.", *lines[1:]]))


@contextmanager
def _one_at_a_time(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _refused("busy", "another `join` is changing this node; try again") from None
        yield
    finally:
        os.close(descriptor)


def _add_peer(config: Config, text: ConfigEditor, it: Invitation, name: str | None) -> str:
    for peer in config.peers:
        if peer.node_id != it.node_id:
            continue
        if peer.address is None or peer.noise_public_key != it.noise_public_key:
            raise _refused(
                "peer_differs",
                f"peer {peer.name!r} has this node id, but not this key and an address",
                f"To take the invitation's, remove that entry from {config.path} and join again.",
            )
        if peer.address != it.address:
            text.set_peer_address(peer.name, str(it.address))
        return peer.name
    name = name or it.name
    if any(peer.name == name for peer in config.peers):
        taken = f"another peer is already called {name!r}"
        raise _refused("name_taken", taken, "Choose a name for this one with --name.")
    text.append_peer(
        {
            "name": name,
            "node_id": str(it.node_id),
            "address": str(it.address),
            "noise_public_key": it.noise_public_key.hex(),
            "sealed": True,
        }
    )
    return name


@contextmanager
def _unattached(config: Config) -> Iterator[None]:
    """Refuse if anybody may know this node by its mesh key. Meanwhile no daemon can start."""

    def attached(how: str) -> Refused:
        return _refused(
            "other_mesh",
            f"the invitation is to another mesh, and this node {how}",
            "A node has one mesh key, and a new one would cut it off from those that it knows.",
            "Either make a second node for that mesh with `tallynode init DIR`, and join there,",
            "or have the other side join this mesh: send it what `tallynode invite` prints here.",
        )

    if config.peers:
        raise attached("already has peers")
    credentials = os.environ.get("CREDENTIALS_DIRECTORY")
    if credentials and Path(credentials, layout.MESH_KEY).exists():
        raise _refused(
            "other_mesh",
            "the invitation is to another mesh, and this node's mesh key is a systemd credential",
            "Put that mesh's key in the credential, then join again.",
        )
    try:
        with offline_snapshot(config.directory / layout.JOURNAL) as db:
            if admissions.page(db, 0, 1) or orders.page(db, 0, 1):
                raise attached("has already traded")
            yield
    except JournalLocked:
        raise _refused(
            "daemon_running",
            "the invitation is to another mesh, and a running node cannot change its mesh key",
            "Stop the daemon, join again, then start it.",
        ) from None


def _listen_for(config: Config, peer: HostPort) -> HostPort | None:
    """A free port in place of the address that `init` chose, where that would not do."""
    if str(config.listen) != DEFAULT_LISTEN:
        return None
    if not cannot_dial(config.listen, peer) and peer.port != config.listen.port:
        return None
    if is_loopback(peer.host):
        host = "::1" if ":" in peer.host else config.listen.host
    else:
        host = "::" if ":" in peer.host else "0.0.0.0"
    return HostPort(host, 0)


def _take_key(directory: Path, psk: bytes) -> Path:
    path = directory / layout.MESH_KEY
    names = (f"{path.name}.old{number or ''}" for number in itertools.count())
    kept = next(directory / name for name in names if not os.path.lexists(directory / name))
    replace_file(kept, path.read_bytes(), like=path)
    replace_file(path, psk.hex().encode() + b"\n", like=path)
    return kept
