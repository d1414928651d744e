"""The `fetch` command, which buys from an x402 server on the web."""

import sys
from typing import get_args

import click

from tallynode.client.failure import Failure
from tallynode.client.purchases import new_task_id
from tallynode.node.cli.support import results
from tallynode.node.cli.support.arguments import max_price_option, text
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.orders import order_failure, reporting_no_order
from tallynode.node.cli.support.terminal import print_note
from tallynode.wire.admin.fetch import FETCH_URL, MAX_DATA_BYTES, FetchRequest, Method


def _read_data(argument: str) -> str:
    data = sys.stdin.buffer.read(MAX_DATA_BYTES + 1) if argument == "-" else argument.encode()
    if len(data) > MAX_DATA_BYTES:
        raise Failure("too_large", f"the data may have at most {MAX_DATA_BYTES} bytes")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Failure("bad_input", "the data must be text in UTF-8") from None


@command("fetch")
@click.argument("url", type=text)
@click.option(
    "--data", "-d", type=text, metavar="TEXT", help="POST this body. - means standard input."
)
@click.option(
    "--method",
    "-X",
    type=click.Choice(get_args(Method)),
    help="The HTTP method. Default: GET, or POST with --data.",
)
@click.option(
    "--content-type",
    type=text,
    metavar="TYPE",
    help="The type of the data. Default: JSON for a JSON object or array, else plain text.",
)
@max_price_option
@click.option(
    "--task-id", type=text, metavar="ID", help="Name the purchase. Repeating an id resumes it."
)
@results.output_option
def fetch(
    invocation: Invocation,
    url: str,
    data: str | None,
    method: Method | None,
    content_type: str | None,
    max_price: str | None,
    task_id: str | None,
    output: str | None,
) -> None:
    """Buy from an x402 server on the web, and print the body of its reply.

    The purchase is an order, within the [[spend]] limits. It is paid at most once, and only to the
    origin of URL. No redirect is followed.
    """
    if content_type is not None and data is None:
        raise click.UsageError("--content-type goes with --data.")
    results.require_writable(output)
    body = None if data is None else _read_data(data)
    daemon = invocation.daemon
    if task_id is None:
        print_note(f"task id: {(task_id := new_task_id())}")
    with reporting_no_order(invocation, task_id):
        order = daemon.call(
            FETCH_URL, FetchRequest(url, body, method, content_type, task_id, max_price)
        )
    if order.state == "completed" and order.result_bytes is not None:
        results.deliver(invocation, order.peer, order, output)
        return
    invocation.answer(order)
    raise order_failure(invocation, order)
