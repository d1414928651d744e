"""`order …`: what this node buys, one step at a time."""

import click

from tallynode.client.failure import Failure
from tallynode.node.cli import artifacts, completion, results
from tallynode.node.cli.format import Record, history, moment, peer_of, price
from tallynode.node.cli.invocation import Invocation, command, text
from tallynode.node.cli.purchase import new_task_id
from tallynode.node.cli.terminal import escape, fields, table
from tallynode.node.cli.transfers import post_watching


def cause_of(order: Record) -> str | None:
    return order["error"] or (order["refusal"] or {}).get("message") or order["detail"] or None


def _choices(invocation: Invocation, order: Record) -> list[str]:
    names = peer_of(order), order["task_id"]
    return [
        escape(f"To pay:     {invocation.spell('order approve', *names)}"),
        escape(f"To refuse:  {invocation.spell('order deny', *names)}"),
        "Nothing is paid until then. For the result, repeat the command with that task id.",
    ]


def order_failure(invocation: Invocation, order: Record) -> Failure:
    """Why an order did not get as far as was asked."""
    refusal = order["refusal"] or {}
    cause = cause_of(order)
    summary = f"task {order['task_id']} at {peer_of(order)}: {order['state']}"
    # The cause may be the peer's text, which must not add lines of its own.
    lines = [escape(f"{summary}: {cause}" if cause else summary)]
    if order["phase"] == "awaiting_approval":
        return Failure("needs_approval", "\n".join([*lines, *_choices(invocation, order)]))
    if order["amount"] is not None:
        show = invocation.spell("order show", peer_of(order), order["task_id"])
        lines.append(escape(f"For what became of the money:  {show}"))
    if refusal.get("reason") == "spend_limit":
        lines.append(f"The limits are the [[spend]] entries of {invocation.config_path}.")
    if refusal.get("reason") == "no_such_service":
        lines.append(escape(f"For what it sells:  {invocation.spell('describe', peer_of(order))}"))
    return Failure(refusal.get("reason") or "order_failed", "\n".join(lines))


def _order(order: Record) -> list[str]:
    refusal, approval = order["refusal"], order["approval"]
    return fields(
        ("task id", order["task_id"]),
        ("peer", peer_of(order)),
        ("service", order["service"]),
        ("state", order["state"]),
        ("detail", order["detail"]),
        ("price", price(order)),
        ("approved", approval and f"{approval['price']}, at {moment(approval['at'])}"),
        ("quote", order["quote_id"]),
        ("transaction", order["transaction"]),
        ("refusal", refusal and f"{refusal['reason']}: {refusal['message']}"),
        ("error", None if refusal and refusal["message"] == order["error"] else order["error"]),
        ("updated", moment(order["updated_at"])),
        ("prompt", order.get("prompt")),
        ("result", order["result_ref"]),
    )


def _finish_step(invocation: Invocation, order: Record) -> None:
    invocation.answer(order, _order if order["ok"] else None)
    if not order["ok"]:
        raise order_failure(invocation, order)


@command("prepare")
@click.argument("peer", type=text, shell_complete=completion.peers)
@click.argument("service", type=text)
@click.argument("prompt", type=text)
@click.option("--task-id", type=text, metavar="ID", help="Name the task. Default: a new id.")
@artifacts.attach_option
def prepare(
    invocation: Invocation,
    peer: str,
    service: str,
    prompt: str,
    task_id: str | None,
    attach: tuple[str, ...],
) -> None:
    """Reserve a task and get its quote. Moves no money.

    PEER is a name, a node id, or `any`. A PROMPT of - is read from standard input.
    """
    work = artifacts.inputs(invocation, prompt, attach)
    task_id = new_task_id() if task_id is None else task_id
    request = {"peer": peer, "service": service, "task_id": task_id, **work}
    _finish_step(invocation, post_watching(invocation.daemon, "/v1/orders/prepare", request))


def _step(name: str, summary: str) -> click.Command:
    @command(name)
    @click.argument("peer", type=text, shell_complete=completion.peers)
    @click.argument("task_id", type=text)
    def step(invocation: Invocation, peer: str, task_id: str) -> None:
        order = invocation.daemon.post(f"/v1/orders/{name}", peer=peer, task_id=task_id)
        _finish_step(invocation, order)

    step.help = summary
    return step


def _decision(name: str, summary: str) -> click.Command:
    @command(name)
    @click.argument("peer", type=text, shell_complete=completion.peers)
    @click.argument("task_id", type=text)
    @click.option("--note", type=text, metavar="TEXT", help="Why, for the order's history.")
    def decide(invocation: Invocation, peer: str, task_id: str, note: str | None) -> None:
        order = invocation.daemon.post(f"/v1/orders/{name}", peer=peer, task_id=task_id, note=note)
        invocation.answer(order, _order)

    decide.help = summary
    return decide


def _orders(orders: list[Record]) -> list[str]:
    if not orders:
        return ["This node has bought nothing."]
    rows = [
        (peer_of(o), o["task_id"], o["service"], o["state"], price(o), moment(o["updated_at"]))
        for o in orders
    ]
    return table(rows, ("PEER", "TASK ID", "SERVICE", "STATE", "PRICE", "UPDATED"))


@command("list")
def list_orders(invocation: Invocation) -> None:
    """List what this node bought."""
    invocation.answer(invocation.daemon.get_all("/v1/orders"), _orders)


@command("show")
@click.argument("peer", type=text, shell_complete=completion.peers)
@click.argument("task_id", type=text)
def show(invocation: Invocation, peer: str, task_id: str) -> None:
    """Show an order and its history, as the journal has them."""
    order = invocation.daemon.get("/v1/orders/show", peer=peer, task_id=task_id)
    invocation.answer(order, lambda order: _order(order) + history(order))


@command("resolve")
@click.argument("peer", type=text, shell_complete=completion.peers)
@click.argument("task_id", type=text)
@click.option("--paid", is_flag=True, help="The payment went through.")
@click.option("--not-paid", is_flag=True, help="No money moved.")
@click.option("--closed", type=text, metavar="TEXT", help="It was settled otherwise, as TEXT says.")
def resolve(
    invocation: Invocation, peer: str, task_id: str, paid: bool, not_paid: bool, closed: str | None
) -> None:
    """Record what you established about an unresolved order."""
    if paid + not_paid + (closed is not None) != 1:
        raise click.UsageError("Give exactly one of --paid, --not-paid and --closed TEXT.")
    resolution = "paid" if paid else "not_paid" if not_paid else "closed"
    order = invocation.daemon.post(
        "/v1/orders/resolve", peer=peer, task_id=task_id, resolution=resolution, note=closed
    )
    invocation.answer(order, _order)


_STEPS = [
    _step("purchase", "Pay a prepared order's quote, once."),
    _step("submit", "Hand a paid or free order to its provider."),
    _step("status", "Ask the provider how the task stands."),
    _step("cancel", "Ask the provider to cancel the task."),
    _decision("approve", "Allow a purchase that waits, at the price that it shows."),
    _decision("deny", "Refuse a purchase that waits, for good."),
]
COMMANDS = [
    click.Group(
        "order",
        [prepare, *_STEPS, list_orders, show, results.fetch, resolve],
        help="Buy step by step, and look after what this node bought.",
    )
]
