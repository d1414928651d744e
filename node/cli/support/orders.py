"""What `buy`, `fetch`, `order` and `market fund` share: reporting how a purchase ended."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from tallynode.client.failure import Failure
from tallynode.client.purchases import cause_of, code_of, state_after
from tallynode.node.cli.support.format import peer_of
from tallynode.node.cli.support.invocation import Invocation, interrupted
from tallynode.node.cli.support.terminal import escape, print_note
from tallynode.wire.admin.orders import BuyReply, OrderView


class NoOrder(Struct, kw_only=True):
    """What `buy --json` prints for a task if the daemon did not reply with an order."""

    task_id: str
    state: str
    result_ref: None = None
    error: str
    code: str

    @classmethod
    def after(cls, task_id: str, failure: Failure) -> "NoOrder":
        state = state_after(failure)
        return cls(task_id=task_id, state=state, error=failure.detail, code=failure.code)


def how_to_resume(task_id: str) -> str:
    return (
        f"To resume without paying twice, repeat the command with --task-id {shlex.quote(task_id)}"
    )


@contextmanager
def reporting_no_order(invocation: Invocation, task_id: str) -> Iterator[None]:
    """Say how to resume a purchase if the call that was to return its order does not."""
    try:
        yield
    except KeyboardInterrupt:
        print_note("", "The purchase goes on in the daemon.", how_to_resume(task_id))
        invocation.answer(NoOrder.after(task_id, interrupted()))
        raise
    except Failure as failure:
        if NoOrder.after(task_id, failure).state == "unknown":
            failure.detail += f"\n{how_to_resume(task_id)}"
        invocation.answer(NoOrder.after(task_id, failure))
        raise


def succeeded(order: BuyReply, wait: bool) -> bool:
    """Say whether the result is here or, for a buyer that does not wait, the work is under way."""
    if wait:
        return order.state == "completed" and order.result_bytes is not None
    return order.accepted or order.place is not None


def order_failure(invocation: Invocation, order: OrderView) -> Failure:
    """Explain why an order did not get as far as the user asked, and what the user can do."""
    peer, cause = peer_of(order), cause_of(order)
    code = code_of(order) or "order_failed"
    summary = f"task {order.task_id} at {peer}: {order.state}"
    lines = [f"{summary}: {cause}" if cause else summary]
    if order.phase == "awaiting_approval":
        lines += [
            f"To pay:     {invocation.command_line('order approve', peer, order.task_id)}",
            f"To refuse:  {invocation.command_line('order deny', peer, order.task_id)}",
            "Nothing is paid until then. For the result, repeat the command with that task id.",
        ]
    elif order.amount is not None:
        show = invocation.command_line("order show", peer, order.task_id)
        lines.append(f"To see what happened to the money:  {show}")
    if code == "spend_limit":
        lines.append(f"The limits are the [[spend]] entries of {invocation.config_path}.")
    if code == "no_such_service":
        lines.append(f"To see what the peer sells:  {invocation.command_line('describe', peer)}")
    # The cause may be the peer's text, which must not add lines of its own to the message.
    return Failure(code, "\n".join(map(escape, lines)))
