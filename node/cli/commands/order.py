"""The `order` commands, which buy one step at a time and show what this node bought."""

import click

from tallynode.node.cli.support import attachments, results
from tallynode.node.cli.support.approval import approve_or_ask
from tallynode.node.cli.support.arguments import amount, peer_argument, task_id_argument, text
from tallynode.node.cli.support.format import history, peer_of, price, timestamp
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.orders import new_task_id, order_failure
from tallynode.node.cli.support.progress import call_with_progress
from tallynode.node.cli.support.terminal import fields, table
from tallynode.wire.admin import orders
from tallynode.wire.admin.endpoint import Endpoint
from tallynode.wire.admin.orders import (
    ApprovalDecision,
    OrderApproval,
    OrderDetail,
    OrderKey,
    OrderResolution,
    OrderView,
    PrepareRequest,
    StepReply,
)


def _order_lines(order: OrderView, prompt: str | None = None) -> list[str]:
    refusal, approval = order.refusal, order.approval
    return fields(
        ("task id", order.task_id),
        ("peer", peer_of(order)),
        ("service", order.service),
        ("state", order.state),
        ("detail", order.detail),
        ("price", price(order)),
        ("approved", approval and f"{approval.price}, at {timestamp(approval.at)}"),
        ("quote", order.quote_id),
        ("transaction", order.transaction),
        ("refusal", refusal and f"{refusal.reason}: {refusal.message}"),
        ("error", None if refusal and refusal.message == order.error else order.error),
        ("updated", timestamp(order.updated_at)),
        ("prompt", prompt),
        ("result", order.result_ref),
    )


def _answer_step(invocation: Invocation, order: StepReply) -> None:
    invocation.answer(order, _order_lines if order.ok else None)
    if not order.ok:
        raise order_failure(invocation, order)


@command("prepare")
@peer_argument
@click.argument("service", type=text)
@click.argument("prompt", type=text)
@click.option("--task-id", type=text, metavar="ID", help="Name the task. Default: a new id.")
@attachments.attach_option
def prepare(
    invocation: Invocation,
    peer: str,
    service: str,
    prompt: str,
    task_id: str | None,
    attach: tuple[str, ...],
) -> None:
    """Reserve a task and get its quote, without paying.

    PEER is a name, a node id, or `any`. A PROMPT of - is read from standard input.
    """
    task_id = new_task_id() if task_id is None else task_id
    request = PrepareRequest(peer, service, prompt, task_id)
    request = attachments.with_inputs(invocation, request, attach)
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
    updated = timestamp(order.updated_at)
    return peer_of(order), order.task_id, order.service, order.state, price(order), updated


def _list_lines(bought: list[OrderView]) -> list[str]:
    if not bought:
        return ["This node has bought nothing."]
    return table(map(_row, bought), ("PEER", "TASK ID", "SERVICE", "STATE", "PRICE", "UPDATED"))


@command("list")
def list_orders(invocation: Invocation) -> None:
    """List what this node bought."""
    invocation.answer(invocation.daemon.all_items(orders.LIST), _list_lines)


def _detail_lines(order: OrderDetail) -> list[str]:
    return _order_lines(order, order.prompt) + history(order.history)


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

    A `blob:` result is fetched from the seller and verified. If the transfer is interrupted, the
    same command resumes it.
    """
    results.require_writable(output)
    fetched = call_with_progress(invocation.daemon, orders.FETCH, OrderKey(peer, task_id), task_id)
    results.deliver(invocation, peer, fetched, output)


@command("resolve")
@peer_argument
@task_id_argument
@click.option("--paid", is_flag=True, help="The payment went through.")
@click.option("--not-paid", is_flag=True, help="No money moved.")
@click.option(
    "--closed", type=text, metavar="TEXT", help="The order was settled in the way that TEXT says."
)
def resolve(
    invocation: Invocation, peer: str, task_id: str, paid: bool, not_paid: bool, closed: str | None
) -> None:
    """Record what you found out about an unresolved order."""
    if paid + not_paid + (closed is not None) != 1:
        raise click.UsageError("Give exactly one of --paid, --not-paid and --closed TEXT.")
    resolution = OrderResolution(
        peer, task_id, "paid" if paid else "not_paid" if not_paid else "closed", closed or ""
    )
    invocation.answer(invocation.daemon.call(orders.RESOLVE, resolution), _order_lines)


order_group = click.Group(
    "order",
    [
        prepare,
        _step_command("purchase", orders.PURCHASE, "Pay a prepared order's quote, at most once."),
        _step_command("submit", orders.SUBMIT, "Send a paid or free order to its seller."),
        _step_command("status", orders.STATUS, "Ask the seller for the state of the task."),
        _step_command("cancel", orders.CANCEL, "Ask the seller to cancel the task."),
        approve,
        deny,
        list_orders,
        show,
        fetch,
        resolve,
    ],
    help="Buy step by step, and manage what this node bought.",
)
