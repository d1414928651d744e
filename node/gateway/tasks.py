"""The gateway's A2A tasks. They are all in the daemon's journal, so this process can stop safely.

A task consists of turns. Each turn is one message from the client, and is bought as one order. The
turn is recorded first, which fixes the order's peer and task id, and is bought only after that. A
retry or a restart therefore cannot buy the same message twice.
"""

import json
import logging
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Literal

import trio
from attrs import frozen
from msgspec.structs import replace

from tallynode.client import purchases
from tallynode.client.asynchronous import AsyncClient
from tallynode.client.failure import Failure
from tallynode.node.gateway import outcomes, protocol, retries
from tallynode.node.gateway.outcomes import TurnOutcome
from tallynode.node.gateway.protocol import Code, Json, Message, RpcError, TaskState
from tallynode.node.gateway.skills import Skill, files_of, prompt_of
from tallynode.node.support.aio import backoff
from tallynode.wire import json_codec
from tallynode.wire.admin import artifacts, conversations, follow, orders
from tallynode.wire.admin.conversations import TurnView
from tallynode.wire.admin.follow import FollowOrder, OrderLine, OutputEvent, ProgressEvent
from tallynode.wire.artifacts import MAX_INPUTS

log = logging.getLogger(__name__)

# These are all the endpoints that the gateway may call.
ENDPOINTS = (
    *purchases.ENDPOINTS,
    *(follow.ORDER, orders.REPLY),
    *(conversations.ADOPT, conversations.ADD, conversations.END),
    *(conversations.SHOW, conversations.LIST),
    *(artifacts.BEGIN, artifacts.PIECE, artifacts.SEAL),
)

MAX_BEGINNING = 256  # This limits the purchases that the daemon has not taken over yet.
MAX_REMEMBERED_REPLIES = 4096
MAX_REASON_CHARS = 2000
DAEMON_TIMEOUT_SECS = 30.0  # This is long enough for a stream to survive a daemon's restart.
CANCEL_TIMEOUT_SECS = 20.0
RETRY_SECS = 1.0


@frozen
class TaskSnapshot:
    """A task at one moment, which is its last turn and that turn's outcome."""

    turn: TurnView
    outcome: TurnOutcome

    @property
    def id(self) -> str:
        return self.turn.task

    @property
    def state(self) -> TaskState:
        return self.outcome.state


_LiveItem = TaskSnapshot | OrderLine | Exception | None


async def adopt_earlier_tasks(admin: AsyncClient, client: str) -> None:
    """Take the tasks that version 0.1.0 stored, unless another token has taken them."""
    adopted = await admin.call(conversations.ADOPT, conversations.Adoption(client))
    if adopted.messages:
        log.info("%d messages from before the upgrade belong to this token", adopted.messages)


class GatewayTasks:
    """Records, buys, follows and cancels the A2A tasks of one client, through the daemon."""

    def __init__(
        self,
        nursery: trio.Nursery,
        admin: AsyncClient,
        skills: Mapping[str, Skill],
        max_price: str | None,
        client: str,
    ) -> None:
        self._nursery = nursery
        self._admin = admin
        self._skills = skills
        self._max_price = max_price
        self._client = client
        self._beginning: set[str] = set()
        # The latest messages that answered a question, so that a retry cannot answer the next one.
        self._replies: dict[tuple[str, str, str], None] = {}

    async def _turns(self, task: str, messages: bool = False) -> list[TurnView]:
        try:
            found = await self._admin.call(
                conversations.SHOW, conversations.ConversationKey(task, messages, self._client)
            )
        except Failure as failure:
            if failure.code == "no_such_task":
                raise RpcError(Code.TASK_NOT_FOUND, f"there is no task {task!r}") from None
            raise
        return found.items

    async def snapshot(self, turn: TurnView, with_result: bool = True) -> TaskSnapshot:
        outcome = outcomes.of_turn(turn)
        if turn.order and outcome.state is TaskState.COMPLETED and (with_result or turn.structured):
            try:
                result = await purchases.result_of(self._admin, turn.order)
                outcome = outcomes.of_result(turn, result)
            except Failure as failure:
                if purchases.is_retryable(failure):
                    raise
                notice = "The task ran, but its result is not available:"
                outcome = outcomes.with_text(TaskState.FAILED, notice, failure.detail)
        return TaskSnapshot(turn, outcome)

    async def current(self, task: str) -> TaskSnapshot:
        """Return the task's current state, and start buying its last turn if necessary."""
        turn = (await self._turns(task))[-1]
        self._begin(turn)
        return await self.snapshot(turn)

    async def changes(self, seen: TaskSnapshot) -> AsyncGenerator[TaskSnapshot | None, None]:
        """Poll the task without end. Yield a snapshot after a change, and otherwise None."""
        pauses = backoff(purchases.FIRST_POLL_SECS, purchases.LONGEST_POLL_SECS)
        answered_at = trio.current_time()
        while True:
            await trio.sleep(next(pauses))
            changed = None
            try:
                self._begin(turn := (await self._turns(seen.id))[-1])
                if turn != seen.turn:
                    changed = seen = await self.snapshot(turn)
                answered_at = trio.current_time()
            except Failure as failure:
                timed_out = trio.current_time() - answered_at > DAEMON_TIMEOUT_SECS
                if timed_out or not purchases.is_retryable(failure):
                    raise
            yield changed

    async def live_changes(
        self, seen: TaskSnapshot
    ) -> AsyncGenerator[TaskSnapshot | ProgressEvent | OutputEvent | None, None]:
        """Do what `changes` does, and also yield the progress and output of the task's order."""
        send, receive = trio.open_memory_channel[_LiveItem](0)
        self._nursery.start_soon(self._send_changes, seen, send, scope := trio.CancelScope())
        try:
            async for item in receive:
                if isinstance(item, Exception):
                    raise item
                if item is None or isinstance(item, TaskSnapshot | ProgressEvent | OutputEvent):
                    yield item
        finally:
            scope.cancel()

    async def _send_changes(
        self,
        seen: TaskSnapshot,
        send: "trio.MemorySendChannel[_LiveItem]",
        scope: trio.CancelScope,
    ) -> None:
        followed = None
        with scope:
            async with trio.open_nursery() as nursery, aclosing(self.changes(seen)) as changes:
                try:
                    while True:
                        if (
                            seen.turn.order
                            and seen.state not in protocol.TERMINAL
                            and followed != seen.turn.key
                        ):
                            followed = seen.turn.key
                            # A structured result is an A2A object, of which a part means nothing.
                            wanted = FollowOrder(
                                seen.turn.peer, followed, output=not seen.turn.structured
                            )
                            nursery.start_soon(self._send_updates, wanted, send)
                        await send.send(changed := await anext(changes))
                        seen = changed or seen
                except Exception as error:  # noqa: BLE001 - the error belongs to the stream's reader.
                    await send.send(error)

    async def _send_updates(
        self,
        wanted: FollowOrder,
        send: "trio.MemorySendChannel[_LiveItem]",
    ) -> None:
        """Send an order's events, also across a restart of the daemon, until this is cancelled."""
        while True:
            with suppress(Failure):
                async with aclosing(self._admin.lines(follow.ORDER, wanted)) as lines:
                    async for line in lines:
                        if isinstance(line, OutputEvent):
                            wanted.offset = line.offset + len(line.data)
                        elif isinstance(
                            line, follow.OrderEndedEvent
                        ) and not purchases.is_under_way(line.order):
                            return
                        await send.send(line)
            await trio.sleep(RETRY_SECS)

    async def _reply(self, message: Message, turn: TurnView) -> bool:
        """Give the message to a running task that has asked a question. Return whether it was."""
        key = turn.task, message.message_id, retries.digest_of(message)
        if key in self._replies:
            return True
        if (order := turn.order) is None or order.question is None:
            return False
        if files_of(message, False):
            raise RpcError(Code.INVALID_PARAMS, "the reply to this question can hold only text")
        text = prompt_of(message, (), False)
        try:
            reply = orders.OrderReply(order.peer, turn.key, text, order.question.number)
            await self._admin.call(orders.REPLY, reply)
        except Failure as failure:
            if purchases.is_retryable(failure):
                raise
            raise RpcError(Code.UNSUPPORTED_OPERATION, failure.detail) from None
        self._replies[key] = None
        if len(self._replies) > MAX_REMEMBERED_REPLIES:
            del self._replies[next(iter(self._replies))]
        return True

    async def send(self, message: Message, skill: Skill | None, named: str | None) -> TaskSnapshot:
        """Record a message, start buying it, and return its task.

        `named` is the skill's id if the client chose the skill. If `skill` is None, the message
        must continue an existing task.
        """
        if len(self._beginning) >= MAX_BEGINNING:
            why = f"{MAX_BEGINNING} purchases wait to begin; send this message again later"
            raise RpcError(Code.INTERNAL_ERROR, why, 503)
        earlier = await self._turns(message.task_id) if message.task_id else []
        if earlier:
            last = earlier[-1]
            if message.context_id not in ("", last.context):
                raise RpcError(Code.INVALID_PARAMS, "the task belongs to another contextId")
            peer = last.order.peer if last.order else last.peer
            skill = Skill(last.skill, peer, last.service, last.structured)
        if skill is None:
            why = f"name a skill as `metadata.skill`: one of {', '.join(self._skills)}"
            raise RpcError(Code.INVALID_PARAMS, why)
        prompt_of(message, (), skill.structured)  # This refuses bad parts before any recording.
        if len(files_of(message, skill.structured)) > MAX_INPUTS:
            raise RpcError(Code.INVALID_PARAMS, f"a message holds at most {MAX_INPUTS} files")
        keys = retries.keys_of(message, skill.id, self._client)
        same_key = [turn for turn in earlier if turn.key in (*keys, *keys.values())]
        if any(retries.repeats(message, named, turn) for turn in same_key):
            return await self.current(message.task_id)
        if earlier and await self._reply(message, earlier[-1]):
            return await self.current(message.task_id)
        for key, earlier_key in keys.items():
            turn = await self._record(key, earlier_key, message, skill, earlier)
            if retries.repeats(message, named, turn):
                break
        return await self.current(turn.task)

    async def _record(
        self, key: str, earlier_key: str, message: Message, skill: Skill, earlier: list[TurnView]
    ) -> TurnView:
        """Record a turn under `key` and return it, or return the turn that has either key."""
        task, context = key, message.context_id or key
        if earlier:
            task, context = earlier[0].task, earlier[0].context
            if (state := (await self.snapshot(earlier[-1])).state) is not TaskState.INPUT_REQUIRED:
                why = f"the task is {state}, and takes no message; send it with no taskId"
                raise RpcError(Code.UNSUPPORTED_OPERATION, why)
        stored = replace(message, task_id=task, context_id=context)
        request = conversations.AddTurn(
            key=key,
            task=task,
            number=len(earlier),
            context=context,
            digest=retries.digest_of(message),
            skill=skill.id,
            peer=skill.peer,
            service=skill.service,
            structured=skill.structured,
            message=json_codec.encode(stored).decode(),
            client=self._client,
            earlier_key=earlier_key,
        )
        try:
            return await self._admin.call(conversations.ADD, request)
        except Failure as failure:
            if failure.code == "wrong_state":
                raise RpcError(Code.UNSUPPORTED_OPERATION, failure.detail) from None
            raise

    def _begin(self, turn: TurnView) -> None:
        """Start buying a turn that has no order yet.

        The daemon continues an order that exists. Buying that again would retry a refused order.
        """
        unbought = turn.order is None and turn.ended is None
        if unbought and turn.key not in self._beginning and len(self._beginning) < MAX_BEGINNING:
            self._beginning.add(turn.key)
            self._nursery.start_soon(self._purchase, turn.task, turn.key)

    async def _purchase(self, task: str, key: str) -> None:
        try:
            turns = await self._turns(task, messages=True)
            if (turn := turns[-1]).key == key and not (turn.order or turn.ended):
                refusal = await self._buy(turns)
                turn = (await self._turns(task))[turn.number]
                if refusal is not None and turn.order is None:
                    await self._end(turn, "rejected", f"Nothing was bought: {refusal}")
                elif turn.ended == "cancelled" and turn.order is not None:
                    # Another gateway took a cancel meanwhile, and free work may have started.
                    await self._admin.call(orders.CANCEL, orders.OrderKey(turn.order.peer, key))
        except (Failure, RpcError) as error:
            log.warning("task %s: its purchase did not begin: %r", task, str(error))
            await trio.sleep(RETRY_SECS)
        except Exception:  # A bug in one purchase must not end the others.
            log.exception("task %s: its purchase failed", task)
            await trio.sleep(RETRY_SECS)
        finally:
            self._beginning.discard(key)

    async def _buy(self, turns: list[TurnView]) -> str | None:
        """Buy the last turn. Return the reason if the purchase was refused, and otherwise None."""
        turn = turns[-1]
        if turn.skill not in self._skills:
            return f"the skill {turn.skill!r} is no longer offered"
        if any(turn.message is None for turn in turns):
            return "the task is so old that its messages are no longer kept"
        *history, message = await self._messages(turns)
        try:
            request = orders.BuyRequest(
                turn.peer, turn.service, "", turn.key, max_price=self._max_price, wait=False
            )
            prompt = prompt_of(message, history, turn.structured)
            request = await self._admin.with_inputs(
                request, prompt, files_of(message, turn.structured)
            )
            order = await self._admin.call(orders.BUY, request)
        except Failure as failure:
            if purchases.is_retryable(failure):
                raise
            return failure.detail
        return str(order.error) if order.phase == "refused" else None

    async def _end(
        self, turn: TurnView, how: Literal["rejected", "cancelled"], reason: str
    ) -> None:
        request = conversations.EndTurn(turn.key, how, reason[:MAX_REASON_CHARS], self._client)
        await self._admin.call(conversations.END, request)

    async def _messages(self, turns: list[TurnView]) -> list[Message]:
        """Return the client's stored messages, with the service's replies between them."""
        messages = []
        for turn in turns:
            if turn.message is not None:
                messages.append(protocol.read(json.loads(turn.message), Message))
            if turn is not turns[-1]:
                answer = outcomes.reply(turn, (await self.snapshot(turn)).outcome)
                messages += [answer] if answer else []
        return messages

    async def cancel(self, task: str) -> TaskSnapshot:
        turn = (await self._turns(task))[-1]
        with trio.move_on_after(CANCEL_TIMEOUT_SECS):
            while turn.order is None and turn.key in self._beginning:
                await trio.sleep(0.05)
                turn = (await self._turns(task))[-1]
        state, why = (await self.snapshot(turn, with_result=False)).state, None
        if state is TaskState.INPUT_REQUIRED and not (turn.order and turn.order.question):
            await self._end(turn, "cancelled", "")
        elif state not in protocol.TERMINAL and (order := turn.order) is not None:
            reply = await self._admin.call(orders.CANCEL, orders.OrderKey(order.peer, turn.key))
            why = None if reply.ok else reply.error
        elif state not in protocol.TERMINAL and turn.key not in self._beginning:
            await self._end(turn, "cancelled", "Nothing was bought.")
            if (await self._turns(task))[-1].order is not None:
                return await self.cancel(task)  # The order was stored just before the ending.
        elif state not in protocol.TERMINAL:
            why = "its provider has not answered yet; try again"
        latest = await self.snapshot((await self._turns(task))[-1])
        if latest.state is TaskState.CANCELED or (
            latest.state is TaskState.WORKING and why is None
        ):
            return latest
        why = why or f"its state is {latest.state}"
        raise RpcError(Code.TASK_NOT_CANCELABLE, f"the task cannot be cancelled: {why}")

    async def newest(self, context: str) -> list[TaskSnapshot]:
        found = await self._admin.call(
            conversations.LIST, conversations.ConversationFilter(context or None, self._client)
        )
        return [await self.snapshot(turn, with_result=False) for turn in found.items]

    async def document(
        self, snapshot: TaskSnapshot, history_length: int | None, with_artifacts: bool = True
    ) -> Json:
        """Return the task as an A2A `Task` object."""
        task: Json = {
            "id": snapshot.id,
            "contextId": snapshot.turn.context,
            "status": outcomes.status(snapshot.turn, snapshot.outcome),
            "metadata": outcomes.metadata(snapshot.turn),
        }
        earlier: list[TurnView] = []
        if history_length != 0 or (with_artifacts and snapshot.turn.number):
            *earlier, last = (await self._turns(snapshot.id, messages=True))[
                : snapshot.turn.number + 1
            ]
            if history_length != 0:
                task["history"] = (await self._messages([*earlier, last]))[-(history_length or 0) :]
        if with_artifacts:
            # A later turn's artifact replaces an earlier artifact that has the same id.
            by_id = {
                artifact.artifact_id: artifact
                for each in [*[await self.snapshot(turn) for turn in earlier], snapshot]
                for artifact in outcomes.artifacts(each.turn, each.outcome)
            }
            task["artifacts"] = list(by_id.values())
        return task
