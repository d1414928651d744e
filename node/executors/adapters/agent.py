"""The worker of an `a2a` service, which passes each task to a standard A2A agent.

The message that is sent has the admission's id. The handle is the id of the agent's own task.
"""

import asyncio
import ssl
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import httpx
from a2a import types as a2a
from a2a.client import A2ACardResolver, Client, ClientCallContext, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientError
from a2a.types import TaskState
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH

from tallynode import Cancelled, CannotAsk, Failed, Handle, NotStarted, Retry, Task, Unknown
from tallynode.node.executors.adapters import agent_updates, artifacts
from tallynode.node.executors.adapters.agent_updates import UpdateReporter
from tallynode.node.executors.adapters.serving import LATE_START_SECS, serve, task_metadata
from tallynode.wire.a2a.live import MAX_QUESTION_BYTES

CALL_TIMEOUT_SECS = 30
HEALTH_CALL_TIMEOUT_SECS = 4
MAX_RESPONSE_BYTES = 96 << 20  # This is enough for the largest result in base64.
MAX_CONNECTIONS = 1024
SHORTEST_POLL_SECS = 0.05
LONGEST_POLL_SECS = 2.0
MAX_LISTED_PAGES = 50
PAGE_TASKS = 100
# An agent may list no history unless it is asked. It lists the newest messages, and ours is first.
LISTED_HISTORY_MESSAGES = 1000
CLOCK_SKEW_SECS = 3600

_ENDED = (
    TaskState.TASK_STATE_COMPLETED,
    TaskState.TASK_STATE_FAILED,
    TaskState.TASK_STATE_CANCELED,
    TaskState.TASK_STATE_REJECTED,
)
_WAITS_FOR = {
    TaskState.TASK_STATE_INPUT_REQUIRED: "more input",
    TaskState.TASK_STATE_AUTH_REQUIRED: "authentication",
}
_REFUSALS = (
    errors.ContentTypeNotSupportedError,
    errors.ExtensionSupportRequiredError,
    errors.InvalidParamsError,
    errors.InvalidRequestError,
    errors.MethodNotFoundError,
    errors.UnsupportedOperationError,
    errors.VersionNotSupportedError,
)
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class _BoundedStream(httpx.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > MAX_RESPONSE_BYTES:
                raise Failed(f"the agent's answer is over the limit of {MAX_RESPONSE_BYTES} bytes")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _limit_response(response: httpx.Response) -> None:
    if response.headers.get("content-encoding", "identity").lower() != "identity":
        raise Failed("the agent compressed its answer, although it was asked not to")
    response.stream = _BoundedStream(response.stream)


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, "localhost" if url.host in ("127.0.0.1", "::1") else url.host, url.port


def _status_of(error: errors.A2AError) -> int:
    cause = error.__cause__
    return cause.response.status_code if isinstance(cause, httpx.HTTPStatusError) else 0


def _was_refused(error: errors.A2AError) -> bool:
    """Return whether this error proves that sending the message started no work."""
    unsent = isinstance(error, _REFUSALS) or isinstance(error.__cause__, _UNSENT)
    return unsent or 300 <= _status_of(error) < 500


def _outcome(agent_task: a2a.Task) -> str | bytes:
    text = artifacts.text_of(agent_task.status.message)
    match agent_task.status.state:
        case TaskState.TASK_STATE_COMPLETED:
            return artifacts.result_of_task(agent_task)
        case TaskState.TASK_STATE_CANCELED:
            raise Cancelled(text)
        case TaskState.TASK_STATE_REJECTED:
            raise NotStarted(text or "the agent rejected the task")
    raise Failed(text or "the agent failed the task")


class AgentAdapter:
    """Sends each task to the agent at most once, and then follows it to its result."""

    def __init__(self, url: str, token_header: str | None) -> None:
        self._url = httpx.URL(url)
        self._token_header = token_header
        self._http: httpx.AsyncClient | None = None
        self._client: Client | None = None
        self._streaming_client: Client | None = None

    async def health(self, task: Task) -> None:
        """Read the agent's card, which may be a static file, and then call the agent itself."""
        try:
            client = await self._read_card(task.secrets)
            with suppress(errors.TaskNotFoundError, errors.InvalidParamsError):
                await client.get_task(
                    a2a.GetTaskRequest(id="00000000-0000-0000-0000-000000000000"),
                    context=ClientCallContext(timeout=HEALTH_CALL_TIMEOUT_SECS),
                )
        except (errors.A2AError, ValueError, ssl.SSLError) as error:
            raise Failed(str(error)) from None

    async def run(self, prompt: str, task: Task) -> object:
        try:
            client = await self._connect(task)
        except Retry as error:
            raise NotStarted("the agent could not be reached") from error
        message = a2a.Message(
            message_id=task.id, role=a2a.Role.ROLE_USER, parts=[a2a.Part(text=prompt)]
        )
        message.metadata.update(task_metadata(task))
        # An agent may reply with a message and no task. It then replies only when the work is done.
        context = ClientCallContext(timeout=task.deadline - task.started_at + CALL_TIMEOUT_SECS)
        replies: Any = client.send_message(a2a.SendMessageRequest(message=message), context=context)
        try:
            async with aclosing(replies):
                reply = await anext(replies)
        except errors.A2AError as error:
            if _was_refused(error):
                raise NotStarted("the agent did not take the task") from error
            if isinstance(error, A2AClientError):
                raise Retry("the agent's answer to the message was lost") from error
            raise Failed("the agent failed with an error") from error
        if reply.HasField("message"):
            return artifacts.result_of_message(reply.message)
        return _outcome(reply.task) if reply.task.status.state in _ENDED else Handle(reply.task.id)

    async def attach(self, task: Task) -> object:
        client = await self._connect(task)
        if task.handle is None:
            return Handle(await self._find(client, task))
        since, reporter, answered = time.monotonic(), UpdateReporter(task), None
        while (agent_task := await self._get(client, task.handle)).status.state not in _ENDED:
            reporter.report(agent_task)
            # The agent may show its question for a moment after it has received the reply.
            if agent_task.status.state in _WAITS_FOR and agent_task.status != answered:
                await self._answer(client, task, agent_task)
                since, answered = time.monotonic(), agent_task.status
            elif agent_task.status != answered and await self._follow(agent_task, reporter):
                since = time.monotonic()
            pause = (time.monotonic() - since) / 10
            await asyncio.sleep(min(max(pause, SHORTEST_POLL_SECS), LONGEST_POLL_SECS))
        return _outcome(agent_task)

    async def _follow(self, agent_task: a2a.Task, reporter: UpdateReporter) -> bool:
        """Report the events of the task's stream, and return whether the task stopped working.

        A stream only makes reports arrive sooner. Polling takes over if the stream fails.
        """
        if self._streaming_client is None:
            return False
        updates: Any = self._streaming_client.subscribe(
            a2a.SubscribeToTaskRequest(id=agent_task.id)
        )
        with suppress(errors.A2AError, Failed):
            async with aclosing(updates):
                async for update in updates:
                    agent_updates.apply(agent_task, update)
                    reporter.report(agent_task)
                    if agent_task.status.state in (*_ENDED, *_WAITS_FOR):
                        return True
        return False

    async def _answer(self, client: Client, task: Task, agent_task: a2a.Task) -> None:
        """Put the agent's question to the buyer and send the reply, or else fail the task."""
        text, reply = artifacts.text_of(agent_task.status.message), None
        if agent_task.status.state == TaskState.TASK_STATE_INPUT_REQUIRED:
            question = text.encode()[:MAX_QUESTION_BYTES].decode(errors="ignore")
            with suppress(CannotAsk):
                reply = await task.ask(question or "The agent needs more input.")
        if reply is None:
            # The agent's task is paused, so no work continues even if the cancel fails.
            with suppress(errors.A2AError):
                await client.cancel_task(a2a.CancelTaskRequest(id=agent_task.id))
            wanted = _WAITS_FOR[agent_task.status.state]
            raise Failed(f"the agent needs {wanted}" + (f": {text}" if text else ""))
        message = a2a.Message(
            message_id=str(uuid.uuid4()),
            task_id=agent_task.id,
            context_id=agent_task.context_id,
            role=a2a.Role.ROLE_USER,
            parts=[a2a.Part(text=reply)],
        )
        context = ClientCallContext(timeout=task.deadline - task.started_at + CALL_TIMEOUT_SECS)
        replies: Any = client.send_message(a2a.SendMessageRequest(message=message), context=context)
        try:
            async with aclosing(replies):
                await anext(replies)
        except errors.A2AError as error:  # If the agent still waits, the buyer is asked again.
            raise Retry("the agent did not take the reply") from error

    async def abort(self, task: Task) -> object:
        client = await self._connect(task)
        handle = task.handle or await self._find(client, task)
        refusal = None
        try:
            await client.cancel_task(a2a.CancelTaskRequest(id=handle))
        except errors.A2AError as error:
            refusal = error
        agent_task = await self._get(client, handle)
        if agent_task.status.state in _ENDED:
            return _outcome(agent_task)
        if agent_task.status.state in _WAITS_FOR:
            raise Cancelled("the agent was waiting for input")
        raise Retry("the agent has not cancelled the task") from refusal

    async def _get(self, client: Client, handle: str) -> a2a.Task:
        try:
            return await client.get_task(a2a.GetTaskRequest(id=handle, history_length=1))
        except errors.TaskNotFoundError:
            raise Unknown(f"the agent no longer knows its task {handle!r}") from None
        except errors.A2AError as error:
            raise Retry("the agent did not answer") from error

    async def _find(self, client: Client, task: Task) -> str:
        """Find the agent's task for our message, after the reply with the task's id was lost."""
        give_up_at = time.monotonic() + LATE_START_SECS
        try:
            while (handle := await self._search(client, task)) is None:
                if time.monotonic() >= give_up_at:
                    raise Unknown("the agent may have received the message, but lists no task")
                await asyncio.sleep(LONGEST_POLL_SECS)
        except (*_REFUSALS, NotImplementedError) as error:
            raise Unknown("the task's id was lost, and the agent does not list tasks") from error
        except errors.A2AError as error:
            raise Retry("the agent did not answer") from error
        return handle

    async def _search(self, client: Client, task: Task) -> str | None:
        request = a2a.ListTasksRequest(page_size=PAGE_TASKS, history_length=LISTED_HISTORY_MESSAGES)
        request.status_timestamp_after.FromSeconds(task.started_at - CLOCK_SKEW_SECS)
        for _ in range(MAX_LISTED_PAGES):
            page = await client.list_tasks(request)
            for listed in page.tasks:
                if any(message.message_id == task.id for message in listed.history):
                    return str(listed.id)
            if not page.next_page_token:
                break
            request.page_token = page.next_page_token
        return None

    async def _connect(self, task: Task) -> Client:
        try:
            return self._client or await self._read_card(task.secrets)
        except (errors.A2AError, Failed, ValueError, ssl.SSLError) as error:
            raise Retry(f"the agent's card could not be used: {error}") from None

    async def _read_card(self, secrets: Mapping[str, str]) -> Client:
        http = self._http = self._http or self._open(secrets)
        url = str(self._url)
        base, card_path = url.rsplit("/", 1) if url.endswith(".json") else (url, None)
        resolver = A2ACardResolver(http, base, card_path or AGENT_CARD_WELL_KNOWN_PATH)
        card = await resolver.get_agent_card(http_kwargs={"timeout": HEALTH_CALL_TIMEOUT_SECS})
        config = ClientConfig(
            httpx_client=http,
            streaming=False,
            polling=True,
            supported_protocol_bindings=["JSONRPC", "HTTP+JSON"],
        )
        self._client = ClientFactory(config).create(card)
        if card.capabilities.streaming:
            self._streaming_client = ClientFactory(replace(config, streaming=True)).create(card)
        return self._client

    def _open(self, secrets: Mapping[str, str]) -> httpx.AsyncClient:
        headers = {"Accept-Encoding": "identity"}
        if (token := secrets.get("token")) is not None:
            name = self._token_header
            headers[name or "Authorization"] = token if name else f"Bearer {token}"

        async def refuse_other_origins(request: httpx.Request) -> None:
            if token is not None and _origin(request.url) != _origin(self._url):
                where = request.url.netloc.decode()
                raise httpx.ConnectError(f"its card names {where}, which must not get the token")

        return httpx.AsyncClient(
            headers=headers,
            verify=ssl.create_default_context(cadata=secrets.get("ca")),
            timeout=CALL_TIMEOUT_SECS,
            # A message is never sent twice, so it must not be lost on an idle connection that the
            # agent is just closing. A short keep-alive makes this side close first.
            limits=httpx.Limits(max_connections=MAX_CONNECTIONS, keepalive_expiry=1),
            event_hooks={"request": [refuse_other_origins], "response": [_limit_response]},
        )


if __name__ == "__main__":
    serve(AgentAdapter)
