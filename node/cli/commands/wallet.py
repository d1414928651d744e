"""The `wallet` command, which shows where to send this node money, and how much it has."""

from tallynode.node.cli.support.invocation import Invocation, command
from tallynode.node.cli.support.terminal import fields
from tallynode.wire.admin.money import WALLET, WalletBalance, WalletView


def _balance(balance: WalletBalance) -> str:
    if balance.error is not None:
        return f"{balance.symbol} on {balance.network} is unknown: {balance.error}"
    return f"{balance.shown} on {balance.network}"


def _wallet_lines(wallet: WalletView) -> list[str]:
    return fields(
        ("address", wallet.address),
        ("signs with", f"a {wallet.signer}"),
        *(("balance", _balance(balance)) for balance in wallet.assets),
        *(("set aside", balance.comparison) for balance in wallet.assets),
    )


@command("wallet")
def show_wallet(invocation: Invocation) -> None:
    """Show the wallet's address and balances."""
    invocation.answer(invocation.daemon.call(WALLET), _wallet_lines)
