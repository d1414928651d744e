"""The `member` and `mesh` commands, with which an owner decides who is on the mesh."""

from collections.abc import Iterator

import click

from tallynode.node.cli.support.arguments import complete_peer, peer_argument, text
from tallynode.node.cli.support.format import count, named_node, price, section
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin import members as api
from tallynode.wire.admin.members import MemberList, MemberView, NodeName, RotationReply

_BY_HAND_REASONS = {
    "unconfirmed": "is not confirmed; `member confirm` sends it the key",
    "unsupported": "runs Net or an older tallynode",
    "other_owner": "does not know this node as the owner; run `mesh owner` there",
}

_peers_argument = click.argument(
    "peers", metavar="PEER...", nargs=-1, required=True, type=text, shell_complete=complete_peer
)


def _label(node: NodeName) -> str:
    return named_node(node.node_id, node.peer_name or node.name)


def _member_table(members: list[MemberView]) -> list[str]:
    rows = [
        (each.node_id, each.name, each.peer_name, each.state, "yes" if each.online else "no")
        for each in members
    ]
    return table(rows, ("NODE ID", "NAME", "PEER", "STATE", "ONLINE"))


def _payment_lines(removed: list[MemberView]) -> list[str]:
    rows = [
        (_label(node), payment.direction, payment.task_id or "(a balance)", price(payment))
        for node in removed
        for payment in node.open_payments
    ]
    if not rows:
        return []
    return [
        "",
        "These payments with removed nodes are still open. `task show`, `order show` and",
        "`prepaid list` describe them, and `unresolved` lists each one once it needs a decision.",
        *table(rows, ("NODE", "DIRECTION", "TASK ID", "PRICE")),
    ]


def _list_lines(listed: MemberList) -> Iterator[str]:
    yield from _member_table(listed.items) if listed.items else ["No other node is known."]
    if listed.owner is None:
        yield from section(["This node knows no owner of the mesh. `mesh owner` names one."])
    elif any(each.state == "unconfirmed" for each in listed.items):
        note = "An unconfirmed node gets no later mesh key until the owner runs `member confirm`."
        yield from section([note])
    yield from _payment_lines(listed.removed)


def _removed_lines(removed: list[MemberView]) -> list[str]:
    if not removed:
        return ["No node has been removed."]
    return _member_table(removed) + _payment_lines(removed)


def _rotation_lines(reply: RotationReply) -> Iterator[str]:
    for node in reply.removed:
        yield f"Removed {_label(node)}."
    yield f"The mesh has a new key, and {count(len(reply.updated), 'other member')} took it."
    yield "Every invitation that was made before is cancelled."
    if reply.pending:
        yield from section(["These members have not answered, and will get the key by themselves:"])
        yield from (f"  {_label(node)}" for node in reply.pending)
    if reply.by_hand:
        yield from section(["These nodes are cut off until you give them the key by hand:"])
        yield from (f"  {_label(node)} {_BY_HAND_REASONS[node.reason]}" for node in reply.by_hand)
        yield "Give the key only to nodes that you know. Anyone with the old key could make a node."
    yield from _payment_lines(reply.removed)


@command("list")
@click.option("--removed", is_flag=True, help="List the removed nodes instead.")
def list_members(invocation: Invocation, removed: bool) -> None:
    """List the members, and the other nodes that are on the mesh."""
    listed = invocation.daemon.call(api.LIST)
    if removed:
        invocation.answer(listed.removed, _removed_lines)
    else:
        invocation.answer(listed.items, lambda _: _list_lines(listed))


@command("confirm")
@_peers_argument
def confirm(invocation: Invocation, peers: tuple[str, ...]) -> None:
    """Make nodes members, so that they get every later mesh key.

    Check each node id with the node's operator first, because any node can announce any name.
    """
    listed = invocation.daemon.call(api.CONFIRM, api.MembersRequest(list(peers)))
    invocation.answer(listed.items, lambda _: _list_lines(listed))


@command("remove")
@_peers_argument
def remove(invocation: Invocation, peers: tuple[str, ...]) -> None:
    """Remove nodes from the mesh, and give the members a new key.

    With --json, this lists the nodes that must be given the new key by hand.
    """
    reply = invocation.daemon.call(api.REMOVE, api.MembersRequest(list(peers)))
    invocation.answer(reply.by_hand, lambda _: _rotation_lines(reply))


@command("rotate")
def rotate(invocation: Invocation) -> None:
    """Give the members a new mesh key.

    With --json, this lists the nodes that must be given the new key by hand.
    """
    reply = invocation.daemon.call(api.ROTATE)
    invocation.answer(reply.by_hand, lambda _: _rotation_lines(reply))


@command("owner")
@peer_argument
def name_owner(invocation: Invocation, peer: str) -> None:
    """Name the node whose rotations this node follows.

    Run this on every node of a mesh that has no owner, including the owner itself, and give the
    same node id each time.
    """
    owner = invocation.daemon.call(api.NAME_OWNER, api.OwnerRequest(peer)).owner
    invocation.answer({"owner": owner}, lambda _: [f"The mesh's owner is node {owner}."])


member_group = click.Group(
    "member",
    [list_members, confirm, remove],
    help="List, confirm and remove the mesh's members.\n\nOnly the owner can confirm and remove.",
)
mesh_group = click.Group(
    "mesh", [rotate, name_owner], help="Rotate the mesh key, or name the mesh's owner."
)
