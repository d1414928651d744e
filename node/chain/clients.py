"""The wallet and the chains that the config names just now."""

from collections.abc import Callable

from tallynode.config.model import Config, WalletSettings
from tallynode.config.tokens import Asset
from tallynode.node.chain.reader import Chain, ChainAt
from tallynode.node.chain.wallet import CommandSigner, KeySigner, Signer
from tallynode.wire.payments.evm import Token


def token_of(asset: Asset) -> Token:
    return Token(asset.network, asset.asset, asset.eip712_name or "", asset.eip712_version or "")


class ChainClients:
    def __init__(self, config: Callable[[], Config], chain_at: ChainAt) -> None:
        self._config = config
        self._chain_at = chain_at
        self._made: tuple[WalletSettings, Signer] | None = None

    def signer(self) -> Signer | None:
        config = self._config()
        if (wallet := config.wallet) is None:
            return None
        if self._made is None or self._made[0] != wallet:
            if wallet.key is not None:
                self._made = wallet, KeySigner(wallet.key)
            else:
                address = (wallet.address or "").lower()
                self._made = wallet, CommandSigner(wallet.signer or (), config.directory, address)
        return self._made[1]

    def chain(self, asset: Asset | None) -> Chain | None:
        """None without an `rpc_url`."""
        if asset is None or asset.rpc_url is None:
            return None
        return self._chain_at(asset.network, asset.rpc_url)
