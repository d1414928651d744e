"""What the bridges have in common."""

import json
import sys
from collections.abc import Callable
from typing import Any, Protocol

from tallynode import Task, worker
from tallynode.node.executors.dumpable import close_to_tasks

# A start whose worker was killed may still be on its way. It is looked for this long.
LATE_START_SECS = 10


class Bridge(Protocol):
    async def run(self, prompt: str, task: Task) -> object: ...
    async def attach(self, task: Task) -> object: ...
    async def abort(self, task: Task) -> object: ...
    async def health(self, task: Task) -> None: ...


def about(task: Task) -> dict[str, Any]:
    """What goes along with the prompt."""
    names = ("task_id", "service", "revision", "context_refs", "tags")
    return {"tallynode": {name: getattr(task, name) for name in names}}


def serve(make: Callable[..., Bridge]) -> None:
    close_to_tasks("bridge")  # Its memory holds keys.
    settings: dict[str, Any] = json.loads(sys.argv[1])
    bridge = make(**settings)
    worker(bridge.run, attach=bridge.attach, abort=bridge.abort, health=bridge.health)
