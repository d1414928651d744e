"""Pricing terms: the prices that an offer names, and the asset registry that they refer to."""

from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from tallynode.wire import json_codec
from tallynode.wire.json_codec import Hex32
from tallynode.wire.payments.signing import digest

_REGISTRY_VERSION = "net-default-1"
_USDC = {"eip712_name": "USDC", "eip712_version": "2"}
_SEPOLIA_USDC = "0x036CbD53842c5426634e7929541eC2318f3dCF7e"
_BASE_USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
_SOLANA_USDC = "EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v"
_SOLANA = "solana:5eykt4UsFv8P8NJdTREpY1vzqKqZKvdp"

# This is Net's default list of assets. With the same list, an offer has the same hash as under Net,
# so a node that is imported from Net keeps its reservations.
_ASSETS = [
    {"id": name, "x402_asset": asset, "decimals": 6, "symbol": symbol, "display_name": label} | more
    for name, asset, symbol, label, more in (
        ("mock:net/token:musd", "musd", "MUSD", "Mock USD (test asset, no value)", {}),
        (
            f"eip155:84532/erc20:{_SEPOLIA_USDC}",
            _SEPOLIA_USDC,
            "USDC",
            "USDC (Base Sepolia testnet)",
            _USDC,
        ),
        (f"eip155:8453/erc20:{_BASE_USDC}", _BASE_USDC, "USDC", "USDC (Base)", _USDC),
        (f"{_SOLANA}/token:{_SOLANA_USDC}", _SOLANA_USDC, "USDC", "USDC (Solana SPL)", {}),
        ("xrpl:0/slip44:144", "XRP", "XRP", "XRP (XRP Ledger)", {}),
    )
]


class RegistryRef(Struct, frozen=True):
    """The version and hash of the list of assets that a provider uses."""

    version: str
    hash: str


class PricingTerms(Struct, frozen=True):
    """The prices of one service, any one of which pays for a task."""

    object: Literal["net.pricing.terms@1"]
    provider: Hex32
    capability: str
    accepts: Annotated[tuple[bytes, ...], Meta(min_length=1)]  # Each price as x402 requirements.
    asset_registry: RegistryRef


def registry_of(provider: bytes) -> RegistryRef:
    registry = {"version": _REGISTRY_VERSION, "assets": _ASSETS, "signer": provider.hex()}
    return RegistryRef(_REGISTRY_VERSION, digest(json_codec.canonical(registry)))


def write_terms(provider: bytes, capability: str, templates: tuple[bytes, ...]) -> str:
    registry = registry_of(provider)
    terms = PricingTerms("net.pricing.terms@1", provider.hex(), capability, templates, registry)
    return json_codec.canonical(terms).decode()


@lru_cache(256)  # Each step of a sale reads its offer again.
def read_terms(text: str) -> PricingTerms:
    return json_codec.decode(text.encode(), PricingTerms)
