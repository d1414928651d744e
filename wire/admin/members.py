"""The mesh's owner, its members and its key."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, NoFields, Text

MemberStanding = Literal["owner", "member", "unconfirmed", "removed"]
ByHandReason = Literal["unconfirmed", "unsupported", "other_owner"]


class MembersRequest(AdminRequest):
    """Names nodes by node id, by their names in [[peers]], or by their names on the roster."""

    peers: Annotated[list[Text], Meta(min_length=1, max_length=2048)]


class OwnerRequest(AdminRequest):
    """Names the node that this node is to obey as the mesh's owner."""

    peer: Text


class OpenPayment(PriceView, kw_only=True):
    """A payment between this node and another, for a task that has not been settled yet.

    A prepaid balance has no task id. It is `prepaid` at the other node, or `held` for that node.
    """

    direction: Literal["bought", "sold", "prepaid", "held"]
    task_id: str | None


class NodeName(Struct):
    """A node. `name` is what the node calls itself, and `peer_name` comes from [[peers]]."""

    node_id: str
    name: str | None
    peer_name: str | None


class MemberView(NodeName):
    """A node and its standing. An `unconfirmed` node has the mesh key, but gets no later key.

    `online` says that this node has a link or a route to the node.
    """

    state: MemberStanding
    online: bool
    open_payments: list[OpenPayment]


class MemberList(Struct):
    """The owner's node id if this node knows it, the nodes on the mesh, and the removed nodes."""

    owner: str | None
    items: list[MemberView]
    removed: list[MemberView]


class ByHandView(NodeName):
    """A node that gets the new key only from its operator.

    The `reason` is `unconfirmed` if the node is not on the roster, `unsupported` if the node runs
    Net or an older tallynode, and `other_owner` if the node does not know this node as the owner.
    """

    reason: ByHandReason


class RotationReply(Struct):
    """Who has the new key. A `pending` member has not answered yet, and gets the key by itself."""

    removed: list[MemberView]
    updated: list[NodeName]
    pending: list[NodeName]
    by_hand: list[ByHandView]


LIST = Endpoint("GET", "/v1/members", NoFields, MemberList, "The mesh's owner and members.")
CONFIRM = Endpoint(
    "POST", "/v1/members/confirm", MembersRequest, MemberList, "Put nodes on the roster."
)
REMOVE = Endpoint(
    "POST", "/v1/members/remove", MembersRequest, RotationReply, "Remove nodes, and rotate the key."
)
ROTATE = Endpoint("POST", "/v1/mesh/rotate", NoFields, RotationReply, "Rotate the mesh key.")
NAME_OWNER = Endpoint("POST", "/v1/mesh/owner", OwnerRequest, MemberList, "Name the mesh's owner.")
