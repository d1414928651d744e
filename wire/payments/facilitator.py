"""The bodies of an x402 facilitator's three routes, as of the protocol's second version."""

from typing import Any

from msgspec import Struct

VERSION = 2

# Reasons that say nothing about the payment: the facilitator itself has failed.
RETRYABLE_REASONS = ("unexpected_verify_error",)


class SupportedKind(Struct, frozen=True, rename="camel"):
    x402_version: int
    scheme: str
    network: str
    extra: dict[str, Any] | None = None


class Supported(Struct, frozen=True):
    kinds: tuple[SupportedKind, ...]

    def kind(self, scheme: str, network: str) -> SupportedKind | None:
        """A network may be listed by its family, as `eip155:*`."""
        names = network, network.partition(":")[0] + ":*"
        found = (k for k in self.kinds if (k.x402_version, k.scheme) == (VERSION, scheme))
        return next((k for k in found if k.network in names), None)


class Verified(Struct, frozen=True, rename="camel"):
    is_valid: bool
    invalid_reason: str | None = None


class Settlement(Struct, frozen=True, rename="camel"):
    """A failure proves nothing, and its transaction need not be the payment's."""

    success: bool
    error_reason: str | None = None
    transaction: str | None = None
    network: str | None = None
    amount: str | None = None


def request(payload: bytes, requirements: bytes) -> bytes:
    """For both verify and settle. Each part has been read as one JSON object, and goes as it is."""
    form = b'{"x402Version":%d,"paymentPayload":%s,"paymentRequirements":%s}'
    return form % (VERSION, payload, requirements)
