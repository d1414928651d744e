"""The assets that a node knows: the well-known ones, and those that [[assets]] describes."""

from typing import Annotated, Literal

from attrs import field, frozen

from tallynode.config.values import Setting
from tallynode.wire.payments import mock, units

EVM = "eip155:"

BlockTag = Literal["safe", "finalized"]
# When a transfer is believed: at a depth that counts its own block, or once a tagged block has it.
Confirmations = int | BlockTag


@frozen
class Asset:
    """A token on one network, with what the node needs in order to sign for and show amounts."""

    network: Annotated[str, Setting()]
    # The token's address, spelled as it goes into offers. Net's comparison is case-sensitive.
    asset: Annotated[str, Setting()]
    symbol: Annotated[str, Setting()]
    decimals: Annotated[int, Setting()]
    # On an EVM network, these two name the EIP-712 domain for which payments are signed.
    eip712_name: Annotated[str | None, Setting()] = None
    eip712_version: Annotated[str | None, Setting()] = None
    # The URL often holds an API key, so it is never shown.
    rpc_url: Annotated[str | None, Setting()] = field(default=None, repr=False)
    other_rpc_urls: tuple[str, ...] = field(default=(), repr=False)  # For when the first fails.
    confirmations: Annotated[Confirmations, Setting()] = 1
    # The most that the wallet refunds automatically in a day for payments to other addresses.
    max_refunds_per_day: Annotated[int | None, Setting()] = None
    # The config's `extra`: what the payment scheme needs besides the EIP-712 domain.
    scheme_extra: tuple[tuple[str, str | int], ...] = ()

    @property
    def is_evm(self) -> bool:
        return self.network.startswith(EVM)

    @property
    def rpc_urls(self) -> tuple[str, ...]:
        return (self.rpc_url, *self.other_rpc_urls) if self.rpc_url else ()

    @property
    def is_eip3009(self) -> bool:
        method = dict(self.scheme_extra).get("assetTransferMethod", "eip3009")
        return self.is_evm and method == "eip3009"

    @property
    def extra(self) -> tuple[tuple[str, str | int], ...]:
        """The `extra` of x402 requirements in this asset."""
        domain = {"name": self.eip712_name, "version": self.eip712_version}
        extra = dict(self.scheme_extra) | {key: value for key, value in domain.items() if value}
        return tuple(sorted(extra.items()))

    def is_named(self, network: str, asset: str) -> bool:
        same = asset.lower() == self.asset.lower() if self.is_evm else asset == self.asset
        return same and network == self.network

    def show(self, amount: int) -> str:
        return units.show(amount, self.symbol, self.decimals)


# The default `confirmations` on the chains that often replace their newest blocks. These are the
# fewest blocks that Circle, the issuer of USDC, waits for before it attests a transfer there.
DEFAULT_CONFIRMATIONS = {f"{EVM}1": 2, f"{EVM}137": 3}  # Ethereum and Polygon.


def _usdc(chain: int, address: str, name: str) -> Asset:
    return Asset(f"{EVM}{chain}", address, "USDC", 6, name, "2")


WELL_KNOWN = (
    Asset(mock.NETWORK, mock.ASSET, "MUSD", 6),
    _usdc(1, "0xA0b86991c6218b36c1d19D4a2e9Eb0cE3606eB48", "USD Coin"),  # Ethereum
    _usdc(137, "0x3c499c542cEF5E3811e1192ce70d8cC03d5c3359", "USD Coin"),  # Polygon
    _usdc(8453, "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", "USD Coin"),  # Base
    _usdc(42161, "0xaf88d065e77c8cC2239327C5EDb3A432268e5831", "USD Coin"),  # Arbitrum One
    _usdc(43114, "0xB97EF9Ef8734C71904D8002F8b6Bc66Dd9c48a6E", "USD Coin"),  # Avalanche
    _usdc(84532, "0x036CbD53842c5426634e7929541eC2318f3dCF7e", "USDC"),  # Base Sepolia
    _usdc(421614, "0x75faf114eafb1BDbe2F0316DF893fd58CE46AA4d", "USD Coin"),  # Arbitrum Sepolia
    Asset(
        "solana:5eykt4UsFv8P8NJdTREpY1vzqKqZKvdp",
        "EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v",
        "USDC",
        6,
    ),
)


@frozen
class Assets:
    """The assets that a node knows. By default, these are the well-known ones."""

    known: tuple[Asset, ...] = WELL_KNOWN

    def find(self, network: str, asset: str) -> Asset | None:
        return next((known for known in self.known if known.is_named(network, asset)), None)

    def show(self, network: str, asset: str, amount: int) -> str:
        """Format an amount in whole tokens if the asset is known, or else in atomic units.

        Mock money is always shown in atomic units.
        """
        found = None if network == mock.NETWORK else self.find(network, asset)
        return found.show(amount) if found else f"{amount} {asset}"

    def plus(self, asset: Asset) -> "Assets":
        """Return these assets with `asset` added, or replacing the entry for the same token."""
        others = (other for other in self.known if not other.is_named(asset.network, asset.asset))
        return Assets((*others, asset))


KNOWN = Assets()
