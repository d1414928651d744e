"""`wallet`: where to send this node money, and how much it has."""

from tallynode.node.cli.format import Record
from tallynode.node.cli.invocation import Invocation, command
from tallynode.node.cli.terminal import fields


def _balance(it: Record) -> str:
    if it["error"] is not None:
        return f"{it['symbol']} on {it['network']} is unknown: {it['error']}"
    return f"{it['shown']} on {it['network']}"


def _wallet(it: Record) -> list[str]:
    return fields(
        ("address", it["address"]),
        ("signs with", f"a {it['signer']}"),
        *(("balance", _balance(asset)) for asset in it["assets"]),
    )


@command("wallet")
def wallet(invocation: Invocation) -> None:
    """Show the wallet's address and balances."""
    invocation.answer(invocation.daemon.get("/v1/wallet"), _wallet)


COMMANDS = [wallet]
