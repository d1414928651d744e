"""The assets that a node knows: the well-known ones, and what [[assets]] makes of them."""

from attrs import field, frozen

from tallynode.wire.payments import mock, units

EVM = "eip155:"


@frozen
class Asset:
    network: str
    asset: str  # Spelled as it goes into offers: Net compares it with letter case.
    symbol: str
    decimals: int
    eip712_name: str | None = None  # With the version, on EVM networks: what signatures are for.
    eip712_version: str | None = None
    rpc_url: str | None = field(default=None, repr=False)  # It often holds a key: never shown.
    confirmations: int = 1
    max_refunds_per_day: int | None = None  # What the wallet repays for other payees, unasked.
    more: tuple[tuple[str, str | int], ...] = ()  # What else the scheme wants in `extra`.

    @property
    def is_evm(self) -> bool:
        return self.network.startswith(EVM)

    @property
    def is_eip3009(self) -> bool:
        return self.is_evm and dict(self.more).get("assetTransferMethod", "eip3009") == "eip3009"

    @property
    def extra(self) -> tuple[tuple[str, str | int], ...]:
        """The `extra` of x402 requirements in this asset."""
        domain = {"name": self.eip712_name, "version": self.eip712_version}
        return tuple(sorted((dict(self.more) | {k: v for k, v in domain.items() if v}).items()))

    def is_named(self, network: str, asset: str) -> bool:
        same = asset.lower() == self.asset.lower() if self.is_evm else asset == self.asset
        return same and network == self.network

    def show(self, amount: int) -> str:
        return units.show(amount, self.symbol, self.decimals)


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
    Asset("xrpl:0", "XRP", "XRP", 6),
)


@frozen
class Assets:
    known: tuple[Asset, ...] = WELL_KNOWN

    def find(self, network: str, asset: str) -> Asset | None:
        return next((it for it in self.known if it.is_named(network, asset)), None)

    def show(self, network: str, asset: str, amount: int) -> str:
        """In the token's units where they are known. Mock money stays in atomic units."""
        found = None if network == mock.NETWORK else self.find(network, asset)
        return found.show(amount) if found else f"{amount} {asset}"

    def plus(self, asset: Asset) -> "Assets":
        others = (it for it in self.known if not it.is_named(asset.network, asset.asset))
        return Assets((*others, asset))


KNOWN = Assets()
