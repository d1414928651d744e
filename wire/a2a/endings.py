"""How one tallynode learns from another that a task has ended, without polling for it."""

from tallynode.wire.msgpack_codec import dump, load

AWAIT = "tally.task.await"  # At the provider: answers once the task ends, or after a moment.
ENDED = "tally.task.ended"  # At the requester: it is worth asking for this task's status.


def write_task(task_id: str) -> bytes:
    return dump(task_id)


def read_task(body: bytes) -> str:
    return load(body, str)
