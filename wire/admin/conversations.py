"""How the A2A gateway keeps its tasks in the journal. None of these endpoints buys anything.

A conversation is one A2A task. Each message of the client is a turn, and each turn is bought as an
order whose task id is the turn's `key`.

`client` is the fingerprint of a gateway's bearer token. A request sees only that client's tasks.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, Text
from tallynode.wire.admin.orders import OrderView

KEY_PREFIX = "a2a-"  # The gateway begins every turn's key with this.


class AddTurn(AdminRequest):
    """A message to record. `number` counts the task's turns from 0."""

    key: Text
    task: Text
    number: Annotated[int, Meta(ge=0)]
    context: Text
    digest: Text
    skill: Text
    peer: Text
    service: Text
    structured: bool
    message: str
    client: Text = ""
    # The key that version 0.1.0 derived for this message. If the client has a turn under that key,
    # the message is not recorded again.
    earlier_key: Text = ""


class EndTurn(AdminRequest):
    """Ends a task at this turn, when no order records the end."""

    key: Text
    how: Literal["rejected", "cancelled"]
    reason: Text
    client: Text = ""


class ConversationKey(AdminRequest):
    """Names one task of the gateway. With `messages`, the reply includes each turn's message."""

    task: Text
    messages: bool = False
    client: Text = ""


class ConversationFilter(AdminRequest):
    """Limits a list to the tasks of one A2A context."""

    context: Text | None = None
    client: Text = ""


class Adoption(AdminRequest):
    """Gives the tasks that have no client, such as those of version 0.1.0, to this client."""

    client: Text


class Adopted(Struct):
    """The number of messages that an adoption gave to its client."""

    messages: int


class TurnView(Struct, kw_only=True):
    """A turn and its order. `message` is null unless it was asked for and is still stored."""

    key: str
    task: str
    number: int
    context: str
    digest: str
    skill: str
    peer: str
    service: str
    structured: bool
    ended: str | None
    reason: str | None
    updated_at: int
    order: OrderView | None
    message: str | None


class TurnList(Struct):
    """All turns of one task, or the last turn of each of several tasks."""

    items: list[TurnView]


ADOPT = Endpoint(
    "POST", "/v1/conversations/adopt", Adoption, Adopted, "Take the tasks that have no client."
)
ADD = Endpoint("POST", "/v1/conversations/add", AddTurn, TurnView, "Record a message, once.")
END = Endpoint("POST", "/v1/conversations/end", EndTurn, TurnView, "End a task that no order ends.")
SHOW = Endpoint(
    "GET", "/v1/conversations/show", ConversationKey, TurnList, "One task of the gateway."
)
LIST = Endpoint(
    "GET", "/v1/conversations", ConversationFilter, TurnList, "The gateway's newest tasks."
)
