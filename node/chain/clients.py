"""Gives the wallet's signer and the chain readers that the current config names."""

from collections.abc import Callable

from tallynode.config.model import Config, WalletSettings
from tallynode.config.tokens import Asset
from tallynode.journal.writer import Journal
from tallynode.node.chain.reader import Chain, ChainAt
from tallynode.node.chain.set_aside import SetAsideSigner
from tallynode.node.chain.wallet import CommandSigner, KeySigner, Signer
from tallynode.wire.payments.evm import Token


def token_of(asset: Asset) -> Token:
    return Token(asset.network, asset.asset, asset.eip712_name or "", asset.eip712_version or "")


class ChainClients:
    """Provides the signer and the chain readers, and follows a reload of the config."""

    def __init__(self, config: Callable[[], Config], chain_at: ChainAt, journal: Journal) -> None:
        self._config = config
        self._journal = journal
        self._chain_at = chain_at
        self._cached_signer: tuple[WalletSettings, Signer] | None = None

    def signer(self) -> Signer | None:
        """Return the signer, which spends only the node's own money, or None without a wallet."""
        config = self._config()
        if (wallet := config.wallet) is None:
            return None
        if self._cached_signer is None or self._cached_signer[0] != wallet:
            if wallet.key is not None:
                self._cached_signer = wallet, KeySigner(wallet.key)
            else:
                address = (wallet.address or "").lower()
                self._cached_signer = (
                    wallet,
                    CommandSigner(wallet.signer or (), config.directory, address),
                )
        return SetAsideSigner(self._cached_signer[1], self._journal, self._find_chain)

    def _find_chain(self, token: Token) -> tuple[Asset, Chain] | None:
        asset = self._config().assets.find(token.network, token.address)
        return (asset, chain) if asset and (chain := self.chain(asset)) else None

    def address(self) -> str | None:
        """Return the wallet's address, or None if the config has no wallet."""
        return signer.address if (signer := self.signer()) else None

    def chain(self, asset: Asset | None) -> Chain | None:
        """Return the reader for the asset's chain, or None if the asset has no `rpc_url`."""
        if asset is None or asset.rpc_url is None:
            return None
        return self._chain_at(asset.network, asset.rpc_urls)
