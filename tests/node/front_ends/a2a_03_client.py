"""Drives a gateway with version 0.3 of the official SDK, and prints what it saw as JSON.

This runs in an environment of its own, because the two versions of the SDK share one name.
"""

import asyncio
import base64
import json
import sys

import httpx
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.client.errors import A2AClientJSONRPCError
from a2a.types import Message, TaskIdParams, TaskQueryParams


def message(message_id, skill, *parts, **fields):
    parts = [{"kind": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return Message(
        message_id=message_id, role="user", parts=parts, metadata={"skill": skill}, **fields
    )


def plain(model):
    return model.model_dump(mode="json", exclude_none=True)


async def last_task(events):
    return [task async for task, _ in events][-1]


async def main(url, token):
    headers = {"Authorization": f"Bearer {token}"}
    async with httpx.AsyncClient(headers=headers, timeout=90, trust_env=False) as http:
        card = await A2ACardResolver(http, url).get_agent_card()

        def client(**options):
            return ClientFactory(ClientConfig(httpx_client=http, **options)).create(card)

        blocking, streaming = client(streaming=False), client(streaming=True)
        seen = {"card": plain(card)}

        file = {"bytes": base64.b64encode(b"\xff\xfe").decode(), "name": "a.bin"}
        parts = "hi", {"kind": "data", "data": {"n": 1}}, {"kind": "file", "file": file}
        sent = await last_task(blocking.send_message(message("old-1", "dump", *parts)))
        seen["sent"] = plain(await blocking.get_task(TaskQueryParams(id=sent.id)))

        events = [each async for each in streaming.send_message(message("old-2", "echo", "two"))]
        seen["updates"] = [plain(update) for _, update in events if update]
        seen["streamed"] = plain(events[-1][0])

        polling = client(streaming=False, polling=True)
        slow = await last_task(polling.send_message(message("old-3", "echo", "sleep:600")))
        resumed = streaming.resubscribe(TaskIdParams(id=slow.id))
        while (await anext(resumed))[0].status.state != "working":
            pass
        seen["cancelled"] = plain(await blocking.cancel_task(TaskIdParams(id=slow.id)))
        seen["resumed"] = plain(await last_task(resumed))
        try:
            await blocking.get_task(TaskQueryParams(id="none"))
        except A2AClientJSONRPCError as error:
            seen["missing"] = error.error.code
    print(json.dumps(seen))


asyncio.run(main(*sys.argv[1:]))
