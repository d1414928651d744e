"""The three ways in which the requester learns that a task has ended.

1. Await. The batch that submits a task to a tallynode also calls `tally.task.await`, which returns
   when the task ends or after a moment, and then asks for the status. A short task is therefore
   over when the submit returns, and needs no further call.
2. Notice. When a longer task ends, a tallynode calls `tally.task.ended` on the requester. The
   notice carries no state, and only makes the driver ask for the status at once.
3. Polling. The driver asks for the status at intervals. With a Net provider this is the only way.
   A tallynode is polled too, but seldom, because it sends no notice if it restarts in between.
"""

from collections.abc import Callable

from tallynode.journal.orders import Key
from tallynode.node.mesh.rpc.dispatch import Handler, Request
from tallynode.wire.a2a import documents, extensions
from tallynode.wire.a2a.bodies import wrap
from tallynode.wire.errors import Malformed
from tallynode.wire.rpc.frames import BAD_REQUEST, OK, Response
from tallynode.wire.rpc.series import SeriesCall

# For a task that ends sooner than this, recording that it is running is not worth a disk sync.
SHORT_TASK_SECS = 0.25

_PAUSE_AFTER_NOTICE_SECS = 0.002
_LONGEST_POLL_SECS = 0.5
_LONGEST_POLL_WITH_NOTICES_SECS = 5.0


def await_calls(task_id: str) -> list[SeriesCall]:
    """Return the calls that follow a submit in its batch. The last of them gives the status."""
    return [
        SeriesCall(extensions.AWAIT, extensions.write_task(task_id)),
        SeriesCall(documents.STATUS, wrap(task_id)),
    ]


def notice_handler(on_notice: Callable[[Key], None]) -> Handler:
    """Return the handler of `tally.task.ended`, which passes the order's key to `on_notice`."""

    async def handle(request: Request) -> Response:
        try:
            task_id = extensions.read_task(request.body)
        except Malformed:
            return Response(BAD_REQUEST, b"the body is not a task id")
        on_notice((request.peer, task_id))
        return Response(OK, b"")

    return handle


def poll_pause(
    backoff_secs: float, waited_secs: float, *, running: bool, expects_notice: bool, notified: bool
) -> float:
    """Return the pause before the next status call, after a call that the provider answered.

    `waited_secs` is how long the order has been in its phase. An order that is not `running` waits
    for the provider's operator, so its pauses may grow as long as the backoff does. `notified` says
    that a notice arrived during the last call, whose reply may therefore be out of date.
    """
    pause = min(backoff_secs, _LONGEST_POLL_SECS) if running else backoff_secs
    if not expects_notice:
        return pause
    if notified:
        return _PAUSE_AFTER_NOTICE_SECS
    return max(pause, min(max(waited_secs, SHORT_TASK_SECS), _LONGEST_POLL_WITH_NOTICES_SECS))
