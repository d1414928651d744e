"""The routes by which the A2A gateway keeps its tasks in the journal. They never buy anything."""

from collections.abc import Callable

from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal import choices, conversations, orders
from tallynode.journal.conversations import Ending, Turn
from tallynode.journal.database import Db
from tallynode.journal.orders import Order, OrderPhase
from tallynode.journal.values import SECOND
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Route, Routes
from tallynode.node.admin.params import peer_id
from tallynode.node.admin.views import current_order_view
from tallynode.node.requester.requester import Requester
from tallynode.node.support.errors import Refused
from tallynode.wire.admin import conversations as api
from tallynode.wire.admin.orders import ANY_PEER

MAX_TURNS = 32
MAX_LISTED = 1000


def _order_of(db: Db, turn: Turn) -> Order | None:
    if turn.provider is not None:
        return orders.get(db, (turn.provider, turn.key))
    chosen = choices.chosen(db, turn.key)
    order = None if chosen is None else orders.get(db, (chosen, turn.key))
    # One provider's refusal does not end the task, because the next provider may accept it.
    return None if order and order.phase is OrderPhase.REFUSED and not order.driven else order


def routes(
    config: Callable[[], Config], journal: Journal, requester: Requester, now_ns: Callable[[], int]
) -> Routes:
    def turn_view(db: Db, turn: Turn, with_message: bool = False) -> api.TurnView:
        order, ending = _order_of(db, turn), turn.ending
        updated_at = max(turn.at, ending.at if ending else 0, order.updated_at if order else 0)
        return api.TurnView(
            key=turn.key,
            task=turn.task,
            number=turn.number,
            context=turn.context,
            digest=turn.digest,
            skill=turn.skill,
            peer=ANY_PEER if turn.provider is None else str(turn.provider),
            service=turn.service,
            structured=turn.structured,
            ended=ending.how if ending else None,
            reason=ending.reason if ending else None,
            updated_at=updated_at // SECOND,
            order=current_order_view(config(), requester, order, prefer_task_state=True)
            if order
            else None,
            message=conversations.message(db, turn.key) if with_message else None,
        )

    async def add(request: api.AddTurn) -> api.TurnView:
        def transaction(db: Db) -> api.TurnView:
            for key in (request.earlier_key, request.key):
                if (recorded := conversations.get(db, request.client, key)) is not None:
                    return turn_view(db, recorded)
            earlier = conversations.of_task(db, request.client, request.task)
            if len(earlier) != request.number or (earlier and earlier[-1].ending):
                raise Refused("wrong_state", "the task has moved on since it asked for input")
            if request.number >= MAX_TURNS:
                raise Refused("wrong_state", f"a task takes at most {MAX_TURNS} messages")
            turn = Turn(
                key=request.key,
                task=request.task,
                number=request.number,
                context=request.context,
                digest=request.digest,
                skill=request.skill,
                provider=None if request.peer == ANY_PEER else peer_id(config(), request.peer),
                service=request.service,
                structured=request.structured,
                at=now_ns(),
            )
            conversations.add(db, request.client, turn, request.message)
            return turn_view(db, turn)

        return await journal.write(transaction)

    async def end(request: api.EndTurn) -> api.TurnView:
        def transaction(db: Db) -> api.TurnView:
            if (turn := conversations.get(db, request.client, request.key)) is None:
                raise Refused("no_such_task", f"the gateway has no message {request.key!r}")
            last = conversations.of_task(db, request.client, turn.task)[-1]
            if turn.ending is None and last == turn:
                turn = replace(turn, ending=Ending(request.how, request.reason, now_ns()))
                conversations.update(db, turn)
            return turn_view(db, turn)

        return await journal.write(transaction)

    async def show(request: api.ConversationKey) -> api.TurnList:
        def read(db: Db) -> api.TurnList:
            if not (turns := conversations.of_task(db, request.client, request.task)):
                raise Refused("no_such_task", f"the gateway has no task {request.task!r}")
            return api.TurnList([turn_view(db, turn, request.messages) for turn in turns])

        return journal.read(read)

    async def newest(request: api.ConversationFilter) -> api.TurnList:
        def read(db: Db) -> api.TurnList:
            turns = conversations.newest(db, request.client, request.context, MAX_LISTED)
            return api.TurnList([turn_view(db, turn) for turn in turns])

        return journal.read(read)

    async def adopt(request: api.Adoption) -> api.Adopted:
        return api.Adopted(await journal.write(lambda db: conversations.adopt(db, request.client)))

    return [
        Route(api.ADOPT, adopt),
        Route(api.ADD, add),
        Route(api.END, end),
        Route(api.SHOW, show),
        Route(api.LIST, newest),
    ]
