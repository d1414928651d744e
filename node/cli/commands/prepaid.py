"""The `prepaid` commands, for the money that is on account between this node and its peers."""

from collections.abc import Iterator
from typing import Any

import click

from tallynode.client.failure import Failure
from tallynode.node.cli.support.arguments import amount, peer_argument, text
from tallynode.node.cli.support.format import price, timestamp
from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.pages import Pages
from tallynode.node.cli.support.terminal import table
from tallynode.wire.admin import prepaid as api
from tallynode.wire.admin.endpoint import PageRequest


def _note(balance: api.BalanceView) -> str | None:
    if balance.unresolved:
        return "see `unresolved`"
    return None if balance.in_transit == "0" else "a top-up or withdrawal is under way"


def _balance_lines(balances: list[api.BalanceView]) -> list[str]:
    if not balances:
        return ["No money is on account."]
    rows = [
        (
            each.peer_name or each.peer,
            "ours" if each.side == "buyer" else "theirs",
            each.shown,
            each.network,
            timestamp(each.used_at),
            _note(each),
        )
        for each in balances
    ]
    return table(rows, ("PEER", "WHOSE", "BALANCE", "NETWORK", "LAST USED", "NOTE"))


def _withdrawal_lines(withdrawals: list[api.Withdrawal]) -> Iterator[str]:
    if not withdrawals:
        yield "There is no balance to withdraw."
    for each in withdrawals:
        if each.arrived:
            yield f"Withdrew {price(each)}."
        elif each.keeps_trying:
            yield f"The withdrawal of {price(each)} is under way, as the order {each.task_id}."


@command("list")
def list_balances(invocation: Invocation) -> None:
    """List this node's balances at providers, and the balances that it holds for buyers."""
    pages = Pages(invocation, api.LIST, PageRequest(), lambda page: len(page.items), None)
    invocation.answer([balance for page in pages for balance in page.items], _balance_lines)


@command("withdraw")
@peer_argument
def withdraw(invocation: Invocation, peer: str) -> None:
    """Take back the whole balance at a provider.

    The next purchase there tops the balance up again, unless `prepay` is taken out of the config.
    """
    withdrawals = invocation.daemon.call(api.WITHDRAW, api.WithdrawRequest(peer)).items
    invocation.answer(withdrawals, _withdrawal_lines)
    for each in withdrawals:
        if not each.arrived:
            ending = "; the daemon keeps trying" if each.keeps_trying else ""
            raise Failure("not_withdrawn", f"{each.error}{ending}")


@command("resolve")
@peer_argument
@click.option(
    "--balance",
    type=amount,
    required=True,
    metavar="N",
    help='The right balance: 2500, or "0.25 USDC".',
)
@click.option("--side", type=click.Choice(["buyer", "seller"]), help="This node's own side.")
@click.option("--network", type=text, help="The balance's network.")
@click.option("--asset", type=text, help="The balance's asset.")
def resolve(invocation: Invocation, **resolution: Any) -> None:
    """Record what an unresolved balance is. This moves no money.

    --side, --network and --asset are needed only if several balances with PEER are unresolved.
    """
    resolved = invocation.daemon.call(api.RESOLVE, api.BalanceResolution(**resolution))
    invocation.answer(resolved, lambda view: [f"The balance is now {view.shown}."])


prepaid_group = click.Group(
    "prepaid", [list_balances, withdraw, resolve], help="List and withdraw prepaid balances."
)
