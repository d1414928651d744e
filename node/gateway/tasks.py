"""The gateway's tasks. The journal holds them all, so this process may end at any moment.

A message is recorded first, which fixes its order's provider and task id. Only then is it bought.
"""

import json
import logging
from collections.abc import AsyncGenerator, Mapping

import trio
from attrs import frozen
from blake3 import blake3
from msgspec.structs import replace

from tallynode.client import purchases
from tallynode.client.async_connection import AsyncAdminClient
from tallynode.client.failure import Failure
from tallynode.node.cli.format import Record
from tallynode.node.gateway import outcomes, protocol, retries
from tallynode.node.gateway.outcomes import Outcome
from tallynode.node.gateway.protocol import Code, Json, Message, RpcError, State
from tallynode.node.gateway.skills import Skill, files_of, prompt_of
from tallynode.node.support.aio import backoff
from tallynode.wire import json_codec
from tallynode.wire.artifacts import MAX_INPUTS, MAX_NAME_BYTES, ref_of

log = logging.getLogger(__name__)

ROUTES = (
    *purchases.ROUTES,
    *("POST /v1/conversations/add", "POST /v1/conversations/end"),
    *("GET /v1/conversations/show", "GET /v1/conversations"),
    *("POST /v1/artifacts/begin", "PUT /v1/artifacts/piece", "POST /v1/artifacts/seal"),
)

MAX_BEGINNING = 256  # Purchases that the daemon has not taken over yet.
MAX_REASON_CHARS = 2000
DAEMON_PATIENCE_SECS = 30.0  # So that a stream outlasts a restart of the daemon.
CANCEL_PATIENCE_SECS = 20.0
RETRY_SECS = 1.0


@frozen
class Snapshot:
    """A task, by its last message."""

    turn: Record
    outcome: Outcome

    @property
    def id(self) -> str:
        return str(self.turn["task"])

    @property
    def state(self) -> State:
        return self.outcome.state


class Tasks:
    def __init__(
        self,
        nursery: trio.Nursery,
        admin: AsyncAdminClient,
        skills: Mapping[str, Skill],
        max_price: str | None,
    ) -> None:
        self._nursery = nursery
        self._admin = admin
        self._skills = skills
        self._max_price = max_price
        self._beginning: set[str] = set()

    async def _turns(self, task: str, messages: bool = False) -> list[Record]:
        try:
            found = await self._admin.get("/v1/conversations/show", task=task, messages=messages)
        except Failure as failure:
            if failure.code == "no_such_task":
                raise RpcError(Code.TASK_NOT_FOUND, f"there is no task {task!r}") from None
            raise
        return list(found["items"])

    async def snapshot(self, turn: Record, with_result: bool = True) -> Snapshot:
        outcome = outcomes.of_turn(turn)
        if outcome.state is State.COMPLETED and (with_result or turn["structured"]):
            try:
                result = await purchases.result_of(self._admin, turn["order"])
                outcome = outcomes.of_result(turn, result)
            except Failure as failure:
                if purchases.is_passing(failure):
                    raise
                lost = f"The result {turn['order']['result_ref']} is not at hand:"
                outcome = outcomes.saying(State.COMPLETED, lost, failure.detail)
        return Snapshot(turn, outcome)

    async def look(self, task: str) -> Snapshot:
        """Also begins a purchase that is recorded, but that a crash kept from the daemon."""
        turn = (await self._turns(task))[-1]
        self._begin(turn)
        return await self.snapshot(turn)

    async def changes(self, seen: Snapshot) -> AsyncGenerator[Snapshot | None, None]:
        """Yields after every look, for ever: None if nothing is new."""
        pauses = backoff(purchases.FIRST_POLL_SECS, purchases.LONGEST_POLL_SECS)
        answered_at = trio.current_time()
        while True:
            await trio.sleep(next(pauses))
            news = None
            try:
                self._begin(turn := (await self._turns(seen.id))[-1])
                if turn != seen.turn:
                    news = seen = await self.snapshot(turn)
                answered_at = trio.current_time()
            except Failure as failure:
                gone = trio.current_time() - answered_at > DAEMON_PATIENCE_SECS
                if gone or not purchases.is_passing(failure):
                    raise
            yield news

    async def send(self, message: Message, skill: Skill | None, named: str | None) -> Snapshot:
        """`named` is the skill if the client chose it. With no skill, it must continue a task."""
        if len(self._beginning) >= MAX_BEGINNING:
            why = f"{MAX_BEGINNING} purchases wait to begin; send this message again later"
            raise RpcError(Code.INTERNAL_ERROR, why, 503)
        earlier = await self._turns(message.task_id) if message.task_id else []
        if earlier:
            last = earlier[-1]
            if message.context_id not in ("", last["context"]):
                raise RpcError(Code.INVALID_PARAMS, "the task belongs to another contextId")
            peer = last["order"]["peer"] if last["order"] else last["peer"]
            skill = Skill(last["skill"], peer, last["service"], last["structured"])
        if skill is None:
            why = f"name a skill as `metadata.skill`: one of {', '.join(self._skills)}"
            raise RpcError(Code.INVALID_PARAMS, why)
        prompt_of(message, (), skill.structured)
        if len(files_of(message, skill.structured)) > MAX_INPUTS:
            raise RpcError(Code.INVALID_PARAMS, f"a message holds at most {MAX_INPUTS} files")
        keys = retries.keys_of(message, skill.id)
        if any(it["key"] in keys and retries.repeats(message, named, it) for it in earlier):
            return await self.look(message.task_id)
        for key in keys:
            turn = await self._record(key, message, skill, earlier)
            if retries.repeats(message, named, turn):
                break
        return await self.look(turn["task"])

    async def _record(
        self, key: str, message: Message, skill: Skill, earlier: list[Record]
    ) -> Record:
        """The turn that has this key, which may be an older one."""
        task, context = key, message.context_id or key
        if earlier:
            task, context = earlier[0]["task"], earlier[0]["context"]
            if (state := (await self.snapshot(earlier[-1])).state) is not State.INPUT_REQUIRED:
                why = f"the task is {state}, and takes no message; send it with no taskId"
                raise RpcError(Code.UNSUPPORTED_OPERATION, why)
        try:
            turn: Record = await self._admin.post(
                "/v1/conversations/add",
                key=key,
                task=task,
                number=len(earlier),
                context=context,
                digest=retries.digest_of(message),
                skill=skill.id,
                peer=skill.peer,
                service=skill.service,
                structured=skill.structured,
                message=json_codec.encode(
                    replace(message, task_id=task, context_id=context)
                ).decode(),
            )
        except Failure as failure:
            if failure.code == "wrong_state":
                raise RpcError(Code.UNSUPPORTED_OPERATION, failure.detail) from None
            raise
        return turn

    def _begin(self, turn: Record) -> None:
        """An order that exists is the daemon's to carry on. Buying again would revive a refusal."""
        unbought = turn["order"] is None and turn["ended"] is None
        if unbought and turn["key"] not in self._beginning and len(self._beginning) < MAX_BEGINNING:
            self._beginning.add(turn["key"])
            self._nursery.start_soon(self._purchase, turn["task"], turn["key"])

    async def _purchase(self, task: str, key: str) -> None:
        try:
            turns = await self._turns(task, messages=True)
            if (turn := turns[-1])["key"] == key and not (turn["order"] or turn["ended"]):
                refusal = await self._buy(turns)
                if (
                    refusal is not None
                    and (await self._turns(task))[turn["number"]]["order"] is None
                ):
                    await self._end(turn, "rejected", f"Nothing was bought: {refusal}")
        except (Failure, RpcError) as error:
            log.warning("task %s: its purchase did not begin: %r", task, str(error))
            await trio.sleep(RETRY_SECS)
        except Exception:  # The boundary: a fault in one purchase ends no other.
            log.exception("task %s: its purchase failed", task)
            await trio.sleep(RETRY_SECS)
        finally:
            self._beginning.discard(key)

    async def _buy(self, turns: list[Record]) -> str | None:
        """Why not, if it was refused."""
        turn = turns[-1]
        if turn["skill"] not in self._skills:
            return f"the skill {turn['skill']!r} is no longer offered"
        if any(it["message"] is None for it in turns):
            return "the task is so old that its messages are no longer kept"
        *history, message = await self._messages(turns)
        try:
            files = [await self._attach(*it) for it in files_of(message, turn["structured"])]
            order = await self._admin.post(
                "/v1/buy",
                peer=turn["peer"],
                service=turn["service"],
                prompt=prompt_of(message, history, turn["structured"]),
                attachments=files,
                task_id=turn["key"],
                max_price=self._max_price,
                wait=False,
            )
        except Failure as failure:
            if purchases.is_passing(failure):
                raise
            return failure.detail
        return str(order["error"]) if order["phase"] == "refused" else None

    async def _attach(self, name: str, data: bytes) -> Record:
        """A request to the gateway is smaller than one piece."""
        ref = ref_of(blake3(data).hexdigest())
        if not (await self._admin.post("/v1/artifacts/begin", ref=ref, size=len(data)))["whole"]:
            await self._admin.put("/v1/artifacts/piece", data, ref=ref, offset="0")
            await self._admin.post("/v1/artifacts/seal", ref=ref)
        return {"ref": ref, "name": name[:MAX_NAME_BYTES]}

    async def _end(self, turn: Record, how: str, reason: str) -> None:
        reason = reason[:MAX_REASON_CHARS]
        await self._admin.post("/v1/conversations/end", key=turn["key"], how=how, reason=reason)

    async def _messages(self, turns: list[Record]) -> list[Message]:
        """The client's that are still kept, and between them what the service answered."""
        messages = []
        for turn in turns:
            if turn["message"] is not None:
                messages.append(protocol.read(json.loads(turn["message"]), Message))
            if turn is not turns[-1]:
                answer = outcomes.reply(turn, (await self.snapshot(turn)).outcome)
                messages += [answer] if answer else []
        return messages

    async def cancel(self, task: str) -> Snapshot:
        turn = (await self._turns(task))[-1]
        with trio.move_on_after(CANCEL_PATIENCE_SECS):
            while turn["order"] is None and turn["key"] in self._beginning:
                await trio.sleep(0.05)
                turn = (await self._turns(task))[-1]
        state, why = (await self.snapshot(turn, with_result=False)).state, None
        if state is State.INPUT_REQUIRED:
            await self._end(turn, "cancelled", "")
        elif state not in protocol.TERMINAL and (order := turn["order"]) is not None:
            asked = await self._admin.post(
                "/v1/orders/cancel", peer=order["peer"], task_id=turn["key"]
            )
            why = None if asked["ok"] else asked["error"]
        elif state not in protocol.TERMINAL and turn["key"] not in self._beginning:
            await self._end(turn, "cancelled", "Nothing was bought.")
        elif state not in protocol.TERMINAL:
            why = "its provider has not answered yet; try again"
        now = await self.snapshot((await self._turns(task))[-1])
        if now.state is State.CANCELED or (now.state is State.WORKING and why is None):
            return now
        why = why or f"it is {now.state}"
        raise RpcError(Code.TASK_NOT_CANCELABLE, f"the task cannot be cancelled: {why}")

    async def newest(self, context: str) -> list[Snapshot]:
        found = await self._admin.get("/v1/conversations", context=context or None)
        return [await self.snapshot(turn, with_result=False) for turn in found["items"]]

    async def document(
        self, it: Snapshot, history_length: int | None, with_artifacts: bool = True
    ) -> Json:
        """The task as A2A writes it."""
        task: Json = {
            "id": it.id,
            "contextId": it.turn["context"],
            "status": outcomes.status(it.turn, it.outcome),
            "metadata": outcomes.metadata(it.turn),
        }
        earlier: list[Record] = []
        if history_length != 0 or (with_artifacts and it.turn["number"]):
            *earlier, last = (await self._turns(it.id, messages=True))[: it.turn["number"] + 1]
            if history_length != 0:
                task["history"] = (await self._messages([*earlier, last]))[-(history_length or 0) :]
        if with_artifacts:
            made = [*[await self.snapshot(turn) for turn in earlier], it]
            by_id = {a.artifact_id: a for s in made for a in outcomes.artifacts(s.turn, s.outcome)}
            task["artifacts"] = list(by_id.values())
        return task
