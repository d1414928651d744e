"""Routes by which the A2A gateway keeps its tasks in the journal. None of them buys anything."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from tallynode.journal import choices, conversations, orders
from tallynode.journal.conversations import Ending, Turn
from tallynode.journal.database import Db
from tallynode.journal.orders import Order, OrderPhase
from tallynode.journal.values import SECOND
from tallynode.node.admin.http.routing import Route
from tallynode.node.admin.params import Params, Text, peer_id
from tallynode.node.admin.views import OrderView, order_fields
from tallynode.node.daemon import Node
from tallynode.node.requester.requester import ANY
from tallynode.node.support.errors import Refused

MAX_TURNS = 32
MAX_LISTED = 1000


class NewTurn(Params):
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


class TurnEnding(Params):
    key: Text
    how: Literal["rejected", "cancelled"]
    reason: Text


class ConversationKey(Params):
    task: Text
    messages: bool = False


class ConversationFilter(Params):
    context: Text | None = None


class TurnView(Struct, kw_only=True):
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
    message: str | None  # If it was asked for, and is still kept.


class Turns(Struct):
    items: list[TurnView]


def _order_of(db: Db, it: Turn) -> Order | None:
    if it.provider is not None:
        return orders.get(db, (it.provider, it.key))
    chosen = choices.chosen(db, it.key)
    order = None if chosen is None else orders.get(db, (chosen, it.key))
    # One provider's refusal does not end the task: the next may take it.
    return None if order and order.phase is OrderPhase.REFUSED and not order.driven else order


class _Handlers:
    def __init__(self, node: Node) -> None:
        self._node = node

    def _view(self, db: Db, it: Turn, with_message: bool = False) -> TurnView:
        order = _order_of(db, it)
        moments = it.at, it.ending.at if it.ending else 0, order.updated_at if order else 0
        fields = order and order_fields(self._node.config, order, of_task=True)
        return TurnView(
            key=it.key,
            task=it.task,
            number=it.number,
            context=it.context,
            digest=it.digest,
            skill=it.skill,
            peer=ANY if it.provider is None else str(it.provider),
            service=it.service,
            structured=it.structured,
            ended=it.ending.how if it.ending else None,
            reason=it.ending.reason if it.ending else None,
            updated_at=max(moments) // SECOND,
            order=OrderView(**fields) if fields else None,
            message=conversations.message(db, it.key) if with_message else None,
        )

    async def add(self, new: NewTurn) -> TurnView:
        def transaction(db: Db) -> TurnView:
            if (known := conversations.get(db, new.key)) is not None:
                return self._view(db, known)
            earlier = conversations.of_task(db, new.task)
            if len(earlier) != new.number or (earlier and earlier[-1].ending):
                raise Refused("wrong_state", "the task has moved on since it asked for input")
            if new.number >= MAX_TURNS:
                raise Refused("wrong_state", f"a task takes at most {MAX_TURNS} messages")
            turn = Turn(
                key=new.key,
                task=new.task,
                number=new.number,
                context=new.context,
                digest=new.digest,
                skill=new.skill,
                provider=None if new.peer == ANY else peer_id(self._node.config, new.peer),
                service=new.service,
                structured=new.structured,
                at=self._node.world.now_ns(),
            )
            conversations.add(db, turn, new.message)
            return self._view(db, turn)

        return await self._node.journal.write(transaction)

    async def end(self, params: TurnEnding) -> TurnView:
        def transaction(db: Db) -> TurnView:
            if (turn := conversations.get(db, params.key)) is None:
                raise Refused("no_such_task", f"the gateway has no message {params.key!r}")
            if turn.ending is None and conversations.of_task(db, turn.task)[-1] == turn:
                ending = Ending(params.how, params.reason, self._node.world.now_ns())
                conversations.update(db, turn := replace(turn, ending=ending))
            return self._view(db, turn)

        return await self._node.journal.write(transaction)

    async def show(self, params: ConversationKey) -> Turns:
        def read(db: Db) -> Turns:
            if not (turns := conversations.of_task(db, params.task)):
                raise Refused("no_such_task", f"the gateway has no task {params.task!r}")
            return Turns([self._view(db, it, params.messages) for it in turns])

        return self._node.journal.read(read)

    async def newest(self, params: ConversationFilter) -> Turns:
        def read(db: Db) -> Turns:
            turns = conversations.newest(db, params.context, MAX_LISTED)
            return Turns([self._view(db, it) for it in turns])

        return self._node.journal.read(read)


def routes(node: Node) -> list[Route[Any, Any]]:
    do, path = _Handlers(node), "/v1/conversations"
    return [
        Route("POST", f"{path}/add", "Record a message, once.", NewTurn, TurnView, do.add),
        Route(
            "POST", f"{path}/end", "End a task that no order ends.", TurnEnding, TurnView, do.end
        ),
        Route("GET", f"{path}/show", "One task of the gateway.", ConversationKey, Turns, do.show),
        Route("GET", path, "The gateway's newest tasks.", ConversationFilter, Turns, do.newest),
    ]
