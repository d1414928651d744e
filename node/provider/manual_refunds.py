"""Finds the prices in real money whose refunds the daemon could not send without its operator."""

from collections.abc import Iterator

from attrs import frozen

from tallynode.config.model import Config, Price, Service
from tallynode.node.chain.wallet import KeySigner
from tallynode.wire.payments import evm, mock


@frozen
class ManualRefund:
    """A price of a service whose refunds stay owed until the operator sends them."""

    service: Service
    network: str
    cause: str

    def __str__(self) -> str:
        return (
            f"refunds of {self.service.id!r} on {self.network} will wait for you in `unresolved`, "
            f"so buyers are not promised a refund: {self.cause}"
        )


def manual_refunds(config: Config) -> Iterator[ManualRefund]:
    for service in config.services:
        for price in service.prices:
            if price.network != mock.NETWORK and (cause := _obstacle(config, price)):
                yield ManualRefund(service, price.network, cause)


def is_paid_to_wallet(config: Config, price: Price) -> bool:
    if (wallet := config.wallet) is None:
        return False
    address = wallet.address if wallet.key is None else KeySigner(wallet.key).address
    return evm.same(address or "", price.pay_to or "")


def _obstacle(config: Config, price: Price) -> str | None:
    asset, wallet = config.assets.find(price.network, price.asset), config.wallet
    if wallet is None or asset is None or not asset.is_evm:
        return "the node has no wallet for that network"
    if is_paid_to_wallet(config, price):
        return None
    if asset.max_refunds_per_day and asset.max_refunds_per_day >= price.amount:
        return None
    return "pay_to is not the wallet, and the asset's max_refunds_per_day does not cover the price"
