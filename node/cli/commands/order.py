"""The `order` commands, which buy one step at a time and show what this node bought."""

from collections.abc import Callable
from typing import Any

import click

from tallynode.client.purchases import new_task_id
from tallynode.node.cli.support import attachments, inputs, results
from tallynode.node.cli.support.approval import approve_or_ask
from tallynode.node.cli.support.arguments import (
    amount,
    complete_peer,
    peer_argument,
    task_id_argument,
    text,
)
from tallynode.node.cli.support.format import charged, count, history, peer_of, price, timestamp
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.orders import order_failure, succeeded
from tallynode.node.cli.support.pages import JsonArray, Pages, after_option, limit_option, shown
from tallynode.node.cli.support.progress import call_with_progress
from tallynode.node.cli.support.terminal import fields, print_lines, table
from tallynode.wire.admin import orders
from tallynode.wire.admin.endpoint import Endpoint
from tallynode.wire.admin.orders import (
    ApprovalDecision,
    BulkResolution,
    BulkResolved,
    OrderApproval,
    OrderDetail,
    OrderFilter,
    OrderKey,
    OrderPage,
    OrderReply,
    OrderResolution,
    OrderView,
    PrepareRequest,
    Resolution,
    StepReply,
)
from tallynode.wire.artifacts import digest_of

_Command = Callable[..., None]


def _result_summary(order: OrderView) -> str | None:
    """Return a short result. A long one is named only by its hash, which would help nobody."""
    if digest_of(order.result_ref) is None or order.download == "text":
        return order.result_ref
    if order.download == "gone":
        return "the provider no longer has the result"
    return "too long to show here; `tallynode order fetch` prints the result"


def _order_lines(order: OrderView, *details: tuple[str, object]) -> list[str]:
    refusal, approval = order.refusal, order.approval
    return fields(
        ("task id", order.task_id),
        ("peer", peer_of(order)),
        ("service", order.service),
        ("state", order.state),
        ("question", order.question and order.question.text),
        ("reply by", order.question and timestamp(order.question.expires_at)),
        ("place", order.place),
        ("detail", order.detail),
        ("price", price(order)),
        ("charged", charged(order)),
        ("approved", approval and f"{approval.price}, at {timestamp(approval.at)}"),
        ("quote", order.quote_id),
        ("transaction", order.transaction),
        ("refusal", refusal and f"{refusal.reason}: {refusal.message}"),
        ("error", None if refusal and refusal.message == order.error else order.error),
        ("updated", timestamp(order.updated_at)),
        *details,
        ("result", _result_summary(order)),
    )


def _answer_step(invocation: Invocation, order: StepReply) -> None:
    invocation.answer(order, _order_lines if order.ok else None)
    if not order.ok:
        raise order_failure(invocation, order)


@command("prepare")
@peer_argument
@click.argument("service", type=text)
@click.argument("prompt", type=text, required=False)
@inputs.input_option
@click.option("--task-id", type=text, metavar="ID", help="Name the task. Default: a new id.")
@attachments.attach_option
def prepare(
    invocation: Invocation,
    peer: str,
    service: str,
    prompt: str | None,
    pairs: inputs.Pairs,
    task_id: str | None,
    attach: tuple[str, ...],
) -> None:
    """Reserve a task and get its quote, without paying.

    PEER is a name, a node id, or `any`. A PROMPT of - is read from standard input.
    """
    task_id = new_task_id() if task_id is None else task_id
    request = PrepareRequest(peer, service, "", task_id)
    request = attachments.with_inputs(invocation, request, attach, prompt, pairs)
    _answer_step(
        invocation, call_with_progress(invocation.daemon, orders.PREPARE, request, task_id)
    )


def _step_command(
    name: str, endpoint: Endpoint[OrderKey, StepReply], summary: str
) -> click.Command:
    @command(name)
    @peer_argument
    @task_id_argument
    def step(invocation: Invocation, peer: str, task_id: str) -> None:
        _answer_step(invocation, invocation.daemon.call(endpoint, OrderKey(peer, task_id)))

    step.help = summary
    return step


_note_option = click.option(
    "--note", type=text, default="", metavar="TEXT", help="A reason, for the order's history."
)


@command("approve")
@peer_argument
@task_id_argument
@_note_option
@click.option("--price", "stated", type=amount, metavar="N", help="Approve only at this price.")
def approve(invocation: Invocation, peer: str, task_id: str, note: str, stated: str | None) -> None:
    """Allow a waiting purchase, at its quoted price."""

    def send(at_price: str | None) -> OrderView:
        return invocation.daemon.call(orders.APPROVE, OrderApproval(peer, task_id, note, at_price))

    def current_price() -> tuple[str, str]:
        order = invocation.daemon.call(orders.SHOW, OrderKey(peer, task_id))
        return order.amount or "0", price(order) or "0"

    invocation.answer(approve_or_ask(invocation, send, stated, current_price), _order_lines)


@command("deny")
@peer_argument
@task_id_argument
@_note_option
def deny(invocation: Invocation, peer: str, task_id: str, note: str) -> None:
    """Refuse a waiting purchase permanently."""
    order = invocation.daemon.call(orders.DENY, ApprovalDecision(peer, task_id, note))
    invocation.answer(order, _order_lines)


def _row(order: OrderView) -> tuple[object, ...]:
    state = order.state if order.place is None else f"{order.state}, place {order.place}"
    updated = timestamp(order.updated_at)
    return (
        peer_of(order),
        order.task_id,
        order.service,
        state,
        price(order),
        charged(order),
        updated,
    )


def _filter_options(unresolved_help: str) -> Callable[[_Command], _Command]:
    """Return a decorator that adds the options which select orders."""
    options = (
        click.option("--unresolved", is_flag=True, help=unresolved_help),
        click.option(
            "--peer",
            "of_peer",
            type=text,
            metavar="PEER",
            shell_complete=complete_peer,
            help="Only orders with this seller.",
        ),
        click.option("--service", type=text, metavar="ID", help="Only orders of this service."),
        click.option(
            "--state",
            type=click.Choice(orders.STATES),
            metavar="STATE",
            help="Only orders in this state or phase, such as waiting or completed.",
        ),
    )

    def decorate(function: _Command) -> _Command:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


@command("list")
@_filter_options("Only orders in the unresolved queue.")
@limit_option
@after_option
def list_orders(
    invocation: Invocation, limit: int | None, of_peer: str | None, **filters: Any
) -> None:
    """List what this node bought, oldest first."""
    wanted = OrderFilter(peer=of_peer, **filters)
    pages = Pages(invocation, orders.LIST, wanted, _size, shown(invocation, limit))
    if invocation.as_json:
        array = JsonArray(invocation)
        for page in pages:
            array.extend(page.items)
        array.close()
    elif rows := [_row(order) for page in pages for order in page.items]:
        print_lines(
            table(rows, ("PEER", "TASK ID", "SERVICE", "STATE", "PRICE", "CHARGED", "UPDATED"))
        )
    else:
        is_filtered = wanted != OrderFilter()
        print_lines(["No order matches." if is_filtered else "This node has bought nothing."])
    pages.print_hint()


def _size(page: OrderPage) -> int:
    return len(page.items)


def _detail_lines(order: OrderDetail) -> list[str]:
    lines = _order_lines(
        order,
        ("attempts", order.attempts or None),
        ("next retry", order.next_retry_at and timestamp(order.next_retry_at)),
        ("prompt", order.prompt),
    )
    advice = ["", *order.advice.splitlines()] if order.advice else []
    return lines + advice + history(order.history)


@command("show")
@peer_argument
@task_id_argument
def show(invocation: Invocation, peer: str, task_id: str) -> None:
    """Show an order and its history, without asking the seller."""
    invocation.answer(invocation.daemon.call(orders.SHOW, OrderKey(peer, task_id)), _detail_lines)


@command("fetch")
@peer_argument
@task_id_argument
@results.output_option
def fetch(invocation: Invocation, peer: str, task_id: str, output: str | None) -> None:
    """Print a completed order's whole result.

    The daemon fetches each result when its task ends. If the daemon has no copy, this command
    fetches one from the seller, and resumes a transfer that was interrupted.
    """
    results.require_writable(output)
    fetched = call_with_progress(invocation.daemon, orders.FETCH, OrderKey(peer, task_id), task_id)
    results.deliver(invocation, peer, fetched, output)


@command("reply")
@peer_argument
@task_id_argument
@click.argument("answer", metavar="TEXT", type=text)
@click.option(
    "--question", type=click.IntRange(1, 2**31), metavar="N", help="Reply only to question N."
)
def reply(
    invocation: Invocation, peer: str, task_id: str, answer: str, question: int | None
) -> None:
    """Answer the question that a running task has asked. This costs nothing."""
    order = invocation.daemon.call(orders.REPLY, OrderReply(peer, task_id, answer, question))
    invocation.answer(order, _order_lines)


@command("follow")
@peer_argument
@task_id_argument
def follow(invocation: Invocation, peer: str, task_id: str) -> None:
    """Print a task's progress, output and questions until it ends, as `buy --follow` does."""
    from tallynode.node.cli.support.following import follow_order, printer_for
    from tallynode.wire.admin.follow import FollowOrder

    printer = printer_for(invocation)
    order = follow_order(invocation, FollowOrder(peer, task_id), printer)
    if not succeeded(order, wait=True):
        invocation.answer(order)
        raise order_failure(invocation, order)
    results.deliver(invocation, order.peer, order, None, printer)


def _resolved_lines(done: BulkResolved) -> list[str]:
    skipped = f" Left {done.skipped} that cannot be resolved in that way." if done.skipped else ""
    return [f"Resolved {count(done.resolved, 'order')}.{skipped}"]


@command("resolve")
@click.argument("peer", type=text, required=False, shell_complete=complete_peer)
@click.argument("task_id", type=text, required=False)
@click.option("--paid", is_flag=True, help="The payment went through.")
@click.option("--not-paid", is_flag=True, help="No money moved.")
@click.option(
    "--closed", type=text, metavar="TEXT", help="The order was settled in the way that TEXT says."
)
@_filter_options("Resolve every unresolved order that the other options select.")
def resolve(
    invocation: Invocation,
    peer: str | None,
    task_id: str | None,
    paid: bool,
    not_paid: bool,
    closed: str | None,
    unresolved: bool,
    of_peer: str | None,
    service: str | None,
    state: str | None,
) -> None:
    """Record what you found out about an unresolved order, or about many.

    \b
      tallynode order resolve PEER TASK_ID --closed TEXT
      tallynode order resolve --unresolved [--peer PEER] [--service ID] --closed TEXT
    """
    if paid + not_paid + (closed is not None) != 1:
        raise click.UsageError("Give exactly one of --paid, --not-paid and --closed TEXT.")
    resolution: Resolution = "paid" if paid else "not_paid" if not_paid else "closed"
    if unresolved and task_id is None and not (peer and of_peer):
        many = BulkResolution(resolution, closed or "", peer or of_peer, service, state)
        invocation.answer(invocation.daemon.call(orders.RESOLVE_MANY, many), _resolved_lines)
        return
    if peer is None or task_id is None or unresolved or of_peer or service or state:
        raise click.UsageError("Give either PEER and TASK_ID, or --unresolved and its filters.")
    one = OrderResolution(peer, task_id, resolution, closed or "")
    invocation.answer(invocation.daemon.call(orders.RESOLVE, one), _order_lines)


order_group = click.Group(
    "order",
    [
        prepare,
        _step_command("purchase", orders.PURCHASE, "Pay a prepared order's quote, at most once."),
        _step_command("submit", orders.SUBMIT, "Send a paid or free order to its seller."),
        _step_command("status", orders.STATUS, "Ask the seller for the state of the task."),
        _step_command("cancel", orders.CANCEL, "Ask the seller to cancel the task."),
        follow,
        reply,
        approve,
        deny,
        list_orders,
        show,
        fetch,
        resolve,
    ],
    help="Buy step by step, and manage what this node bought.",
)
