"""Applies an invitation to a node's directory: adds the peer, and may replace the mesh key."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from attrs import frozen
from msgspec.structs import replace

from tallynode.config import layout
from tallynode.config.edit import ConfigEditor
from tallynode.config.files import replace_file
from tallynode.config.invitation import Invitation
from tallynode.config.keys import credential_for, load_identity, write_mesh_key
from tallynode.config.load import load
from tallynode.config.model import Config, HostPort
from tallynode.config.roster_file import read_state, write_state
from tallynode.config.template import DEFAULT_LISTEN
from tallynode.journal import admissions, orders
from tallynode.journal.errors import JournalLocked
from tallynode.journal.writer import offline_snapshot
from tallynode.node.cli.commands.join.redeem import redeem
from tallynode.node.cli.support.reachability import cannot_dial, is_loopback
from tallynode.node.support.errors import Refused
from tallynode.wire.members.joining import Ticket, Welcome
from tallynode.wire.members.state import MemberState, for_key


@frozen
class JoinResult:
    """What joining has changed."""

    config: Config  # The config after the change.
    name: str
    changed: bool
    old_mesh_key: Path | None
    new_listen: HostPort | None
    is_member: bool | None  # Whether the node is on the roster. Only a redeemed ticket tells us.


def apply_invitation(
    config_path: Path, invitation: Invitation, name: str | None, *, replace_key: bool = False
) -> JoinResult:
    directory = config_path.parent
    if load_identity(directory).node_id == invitation.node_id:
        raise _refused("own_invitation", "this node made the invitation; give it to another node")
    with _lock_directory(directory), ExitStack() as stack:
        config, editor = load(config_path), ConfigEditor(config_path)
        name = _add_peer(config, editor, invitation, name)
        state = read_state(directory, config.psk)
        if any(map(invitation.is_for, state.keys[1:])):
            outdated = "this invitation was made before the mesh key was rotated; ask for a new one"
            raise _refused("invitation_cancelled", outdated)
        is_new_key = not invitation.is_for(state.key)
        is_other_mesh = is_new_key and not (replace_key or _is_rotation(config, state, invitation))
        if is_other_mesh:
            stack.enter_context(_require_unused_node(config))
        listen = _listen_for(config, invitation.address) if is_other_mesh else None
        if listen is not None:
            editor.set_listen(str(listen))
        is_member = None
        if isinstance(invitation.secret, Ticket):
            welcome = redeem(config, invitation, invitation.secret)
            _record_owner(directory, state, welcome)
            key, is_member = welcome.key, welcome.is_member
        else:
            key = invitation.secret
        # The key is written first. If a crash left the new peer with the old key, the next `join`
        # would be refused, because a node that has peers does not move to another mesh.
        old_key = _replace_mesh_key(directory, state.key, key) if is_new_key else None
        editor.save()
        updated = load(config_path)
    return JoinResult(updated, name, updated != config, old_key, listen, is_member)


def _is_rotation(config: Config, state: MemberState, invitation: Invitation) -> bool:
    """Return whether the invitation comes from a node of our own mesh, which has a newer key."""
    keyring = state.keyring()
    members = keyring.members
    if invitation.node_id in keyring.removed:
        return False  # A removed node may still be in `[[peers]]`, but its key is not the mesh's.
    if state.roster_owned_by(config.identity) and len(members) > 1:
        return False  # Only this node makes its mesh's keys, so the inviter has left the mesh.
    return invitation.node_id in {state.owner, *members, *(peer.node_id for peer in config.peers)}


def _record_owner(directory: Path, old: MemberState, welcome: Welcome) -> None:
    """Take the inviter's word for who owns the mesh, unless this node knows the owner already."""
    state = for_key(old, welcome.key)
    if state.owner is None and welcome.owner is not None:
        write_state(directory, replace(state, owner=welcome.owner))


def _refused(code: str, *lines: str) -> Refused:
    return Refused(code, "\n".join([lines[0], "Nothing was changed.", *lines[1:]]))


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _refused("busy", "another `join` is changing this node; try again") from None
        yield
    finally:
        os.close(descriptor)


def _add_peer(
    config: Config, editor: ConfigEditor, invitation: Invitation, name: str | None
) -> str:
    for peer in config.peers:
        if peer.node_id != invitation.node_id:
            continue
        if peer.address is None or peer.noise_public_key != invitation.noise_public_key:
            raise _refused(
                "peer_differs",
                f"peer {peer.name!r} has this node id, but has another key or no address",
                f"To use the invitation, remove that entry from {config.path} and join again.",
            )
        if peer.address != invitation.address:
            editor.set_peer_address(peer.name, str(invitation.address))
        return peer.name
    name = name or invitation.name
    if any(peer.name == name for peer in config.peers):
        taken = f"another peer is already called {name!r}"
        raise _refused("name_taken", taken, "Choose a name for this one with --name.")
    editor.append_peer(
        {
            "name": name,
            "node_id": str(invitation.node_id),
            "address": str(invitation.address),
            "noise_public_key": invitation.noise_public_key.hex(),
            "sealed": True,
        }
    )
    return name


@contextmanager
def _require_unused_node(config: Config) -> Iterator[None]:
    """Refuse if other nodes may rely on the mesh key, and keep a daemon from starting meanwhile."""

    def in_use(how: str) -> Refused:
        return _refused(
            "other_mesh",
            f"the invitation is to another mesh, and this node {how}",
            "A node has one mesh key, and a new key would cut it off from the nodes that it knows.",
            "If the key of this node's own mesh has been rotated, join again with --replace-key.",
            "Otherwise make a second node for that mesh with `tallynode init DIR`, and join there,",
            "or have the other side join this mesh: send it what `tallynode invite` prints here.",
        )

    if config.peers:
        raise in_use("already has peers")
    if credential_for(config.directory / layout.MESH_KEY):
        raise _refused(
            "other_mesh",
            "the invitation is to another mesh, and this node's mesh key is a systemd credential",
            "Put that mesh's key in the credential, then join again.",
        )
    try:
        with offline_snapshot(config.directory / layout.JOURNAL) as db:
            if admissions.page(db, 0, 1) or orders.page(db, 0, 1):
                raise in_use("has already traded")
            yield
    except JournalLocked:
        raise _refused(
            "daemon_running",
            "the invitation is to another mesh, and a running node cannot move to another mesh",
            "Stop the daemon, join again, then start it.",
            "If the key of this node's own mesh has been rotated, join again with --replace-key.",
        ) from None


def _listen_for(config: Config, peer: HostPort) -> HostPort | None:
    """Choose a new `listen` if the node still has the default, and that cannot reach the peer."""
    if str(config.listen) != DEFAULT_LISTEN:
        return None
    if not cannot_dial(config.listen, peer) and peer.port != config.listen.port:
        return None
    if is_loopback(peer.host):
        host = "::1" if ":" in peer.host else config.listen.host
    else:
        host = "::" if ":" in peer.host else "0.0.0.0"
    return HostPort(host, 0)


def _replace_mesh_key(directory: Path, old: bytes, new: bytes) -> Path:
    """Write the new mesh key, and return the path of the file that keeps the old key."""
    names = (f"{layout.MESH_KEY}.old{number or ''}" for number in itertools.count())
    kept = next(directory / name for name in names if not os.path.lexists(directory / name))
    replace_file(kept, old.hex().encode() + b"\n")
    write_mesh_key(directory, new)
    return kept
