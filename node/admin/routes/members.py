"""The routes about the mesh's owner, its members and its key."""

from collections import defaultdict
from collections.abc import Callable

from tallynode.config.model import Config
from tallynode.journal import admissions, orders, prepaid
from tallynode.journal.database import Db
from tallynode.journal.values import Owner
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.params import peer_id
from tallynode.node.admin.views import peer_name
from tallynode.node.mesh.membership.membership import Membership, Rotation
from tallynode.node.mesh.mesh import Mesh
from tallynode.node.recovery.unresolved import stake
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import members as api
from tallynode.wire.admin.endpoint import NoFields
from tallynode.wire.members.roster import Member


def _open_payments(db: Db, config: Config) -> dict[Owner, list[api.OpenPayment]]:
    """Collect, by the other party, the unfinished or unresolved payments, and the balances."""
    found = defaultdict(list)
    for order in orders.unfinished(db):
        if order.quoted and order.spent_on is not None:
            price = stake(order.quoted.price, config.assets)
            bought = api.OpenPayment(direction="bought", task_id=order.brief.task_id, **price)
            found[Owner.peer(order.provider)].append(bought)
    for admission in admissions.at_stake(db):
        if admission.payment:
            price = stake(admission.payment.price, config.assets)
            sold = api.OpenPayment(direction="sold", task_id=admission.task_id, **price)
            found[admission.owner].append(sold)
    for account in prepaid.everything(db):
        if account.balance > 0:
            key = account.key
            balance = api.OpenPayment(
                direction="held" if key.role == "provider" else "prepaid",
                task_id=None,
                **stake(key.money(account.balance), config.assets),
            )
            found[Owner.peer(key.peer)].append(balance)
    return found


def routes(
    config: Callable[[], Config], journal: Journal, mesh: Mesh, membership: Membership
) -> Routes:
    def names(member: Member) -> tuple[str, str | None, str | None]:
        node_id, current = member.node_id, config()
        name = current.name if node_id == current.identity.node_id else mesh.announced_name(node_id)
        return str(node_id), name or member.name, peer_name(current, node_id)

    def member_id(name: str) -> int:
        """A name on the roster counts last, and only if no other node goes by that name."""
        try:
            return peer_id(config(), name)
        except Refused:
            roster = membership.state.roster
            listed = (*roster.members, *roster.removed) if roster else ()
            if not (ids := {member.node_id for member in listed if member.name == name}):
                cause = f"{name!r} is no node id and no member's name; see `member list`"
                raise Refused("unknown_peer", cause) from None
        ids |= {node.node_id for node in mesh.providers(None) if node.name == name}
        if len(ids) > 1:
            cause = f"{len(ids)} nodes call themselves {name!r}; give a node id from `member list`"
            raise Refused("ambiguous_name", cause)
        return ids.pop()

    def member_ids(request: api.MembersRequest) -> list[int]:
        return list(dict.fromkeys(map(member_id, request.peers)))

    def member_list() -> api.MemberList:
        state, own_id = membership.state, config().identity.node_id
        payments = journal.read(lambda db: _open_payments(db, config()))

        def view(member: Member, standing: api.MemberStanding) -> api.MemberView:
            node_id = member.node_id
            online = node_id == own_id or mesh.member_sessions.is_reachable(node_id)
            return api.MemberView(
                *names(member),
                "owner" if node_id == state.owner else standing,
                online and standing != "removed",
                payments.get(Owner.peer(node_id), []),
            )

        members, removed = (
            (state.roster.members, state.roster.removed) if state.roster else ((), ())
        )
        items = [view(member, "member") for member in members]
        items += [view(node, "unconfirmed") for node in membership.unconfirmed()]
        owner = None if state.owner is None else str(state.owner)
        return api.MemberList(owner, items, [view(member, "removed") for member in removed])

    def rotation_reply(rotation: Rotation, removed: list[int]) -> api.RotationReply:
        return api.RotationReply(
            removed=[each for each in member_list().removed if int(each.node_id) in removed],
            updated=[api.NodeName(*names(member)) for member in rotation.updated],
            pending=[api.NodeName(*names(member)) for member in rotation.pending],
            by_hand=[api.ByHandView(*names(node), reason) for node, reason in rotation.by_hand],
        )

    async def list_members(_: NoFields) -> api.MemberList:
        return member_list()

    async def confirm(request: api.MembersRequest) -> api.MemberList:
        await membership.confirm(member_ids(request))
        return member_list()

    async def remove(request: api.MembersRequest) -> api.RotationReply:
        node_ids = member_ids(request)
        return rotation_reply(await membership.rotate(node_ids), node_ids)

    async def rotate(_: NoFields) -> api.RotationReply:
        return rotation_reply(await membership.rotate(), [])

    async def name_owner(request: api.OwnerRequest) -> api.MemberList:
        await membership.name_owner(peer_id(config(), request.peer))
        return member_list()

    return [
        Route(api.LIST, list_members, read_only_handler=list_members),
        Route(api.CONFIRM, confirm),
        Route(api.REMOVE, remove),
        Route(api.ROTATE, rotate),
        Route(api.NAME_OWNER, name_owner),
    ]
