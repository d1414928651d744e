"""The entry point and the interface that the adapters share."""

import json
import sys
from collections.abc import Callable
from typing import Any, Protocol

from tallynode import Task, worker
from tallynode.node.executors.dumpable import make_undumpable

# If an adapter was killed while it sent a request to start work, the request may still arrive. The
# next adapter searches for that work for this long before it concludes that there is none.
LATE_START_SECS = 10


class Adapter(Protocol):
    """The four functions that `tallynode.worker` takes."""

    async def run(self, prompt: str, task: Task) -> object: ...
    async def attach(self, task: Task) -> object: ...
    async def abort(self, task: Task) -> object: ...
    async def health(self, task: Task) -> None: ...


def task_metadata(task: Task) -> dict[str, Any]:
    """Return the fields of the task that are sent along with its prompt."""
    names = ("task_id", "service", "revision", "context_refs", "tags")
    return {"tallynode": {name: getattr(task, name) for name in names}}


def serve(make: Callable[..., Adapter]) -> None:
    """Serve an adapter, whose settings are a JSON object in the first command-line argument."""
    make_undumpable("adapter")  # The process's memory holds the service's secrets.
    settings: dict[str, Any] = json.loads(sys.argv[1])
    adapter = make(**settings)
    worker(adapter.run, attach=adapter.attach, abort=adapter.abort, health=adapter.health)
