"""An agent built on a2a-sdk, which does what each prompt says and notes it in `agent.log`.

Usage: sample_agent.py PORT TOKEN. Its JSON-RPC card is at the usual path, and others are at
/rest.json (HTTP+JSON), /old.json (A2A 0.3) and /away.json (which names another port).
"""

import asyncio
import os
import sys

import uvicorn
from a2a.helpers import new_data_part, new_task_from_user_message, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, Part
from starlette.applications import Starlette
from starlette.responses import Response

PORT, TOKEN = int(sys.argv[1]), sys.argv[2]
PARTS = {
    "data": [new_data_part({"n": "1"})],
    "raw": [Part(raw=b"\xff\x00")],
    "url": [Part(url="https://files.example/a")],
    "mixed": [Part(text="see"), Part(raw=b"\xff", filename="a.bin")],
}


def note(line):
    with open("agent.log", "a") as log:
        print(line, file=log)


async def opened(gate):
    while not os.path.exists(gate):  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.05)


class Sample(AgentExecutor):
    async def execute(self, context, event_queue):
        prompt = context.get_user_input()
        verb, _, rest = prompt.partition(" ")
        if context.current_task is None:
            note(f"start {context.message.metadata['tallynode']['task_id']}")
        if verb == "message":
            await event_queue.enqueue_event(new_text_message(rest))
            return
        if context.current_task is not None:  # This message is the reply to a question.
            task = TaskUpdater(event_queue, context.task_id, context.context_id)
            await task.start_work(task.new_agent_message([Part(text="writing")]))
            await task.add_artifact([Part(text=prompt)], "story")
            await opened(prompt)
            await task.add_artifact([Part(text=", the end")], "story", append=True)
            await task.complete()
            return
        if verb == "hesitate":  # So the sender has no task id until the gate opens.
            await opened(rest)
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        if verb == "wait":
            await opened(rest)
        if verb == "raise":
            raise RuntimeError("a private detail")
        endings = {"fail": task.failed, "reject": task.reject, "ask": task.requires_input}
        if outcome := (endings | {"quit": task.cancel, "say": task.complete}).get(verb):
            await outcome(task.new_agent_message([Part(text=rest)]))
            return
        await task.add_artifact(PARTS.get(verb) or [Part(text=letter) for letter in prompt.upper()])
        await task.complete()

    async def cancel(self, context, event_queue):
        note(f"cancel {context.current_task.history[0].metadata['tallynode']['task_id']}")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def card(binding="JSONRPC", version="1.0", url=f"http://127.0.0.1:{PORT}/rpc"):
    interface = AgentInterface(url=url, protocol_binding=binding, protocol_version=version)
    return AgentCard(
        name="sample",
        description="For tests",
        version="1",
        capabilities=AgentCapabilities(streaming=True),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        supported_interfaces=[interface],
    )


class Handler(DefaultRequestHandler):
    async def on_list_tasks(self, params, context):
        if not params.HasField("history_length"):  # A2A leaves the default to each agent.
            params.history_length = 0
        return await super().on_list_tasks(params, context)


handler = Handler(Sample(), InMemoryTaskStore(), card())
routes = Starlette(
    routes=[
        *create_agent_card_routes(card()),
        *create_agent_card_routes(card(version="0.3"), card_url="/old.json"),
        *create_agent_card_routes(
            card("HTTP+JSON", url=f"http://127.0.0.1:{PORT}/rest"), card_url="/rest.json"
        ),
        *create_agent_card_routes(
            card(url=f"http://127.0.0.1:{os.environ['AWAY_PORT']}/rpc"), card_url="/away.json"
        ),
        *create_jsonrpc_routes(handler, "/rpc", enable_v0_3_compat=True),
        *create_rest_routes(handler, path_prefix="/rest"),
    ]
)


async def app(scope, receive, send):
    headers = dict(scope["headers"])
    shown = headers.get(b"authorization", b"Bearer " + headers.get(b"x-api-key", b""))
    allowed = scope["path"].endswith(".json") or shown == f"Bearer {TOKEN}".encode()
    await (routes if allowed else Response(status_code=401))(scope, receive, send)


uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning", lifespan="off")
