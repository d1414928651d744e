"""The bodies of a facilitator's `/supported`, `/verify` and `/settle`, in version 2 of x402."""

from typing import Any

from msgspec import Struct

VERSION = 2
MAX_TRANSACTION_BYTES = 128

# Reasons that say nothing about the payment: the facilitator itself has failed.
RETRYABLE_REASONS = ("unexpected_verify_error",)


class SupportedKind(Struct, frozen=True, rename="camel"):
    """One scheme on one network that a facilitator can settle."""

    x402_version: int
    scheme: str
    network: str
    extra: dict[str, Any] | None = None


class Supported(Struct, frozen=True):
    """The reply to `/supported`."""

    kinds: tuple[SupportedKind, ...]

    def kind(self, scheme: str, network: str) -> SupportedKind | None:
        """Find the entry for a network, which may be listed by its family, such as `eip155:*`."""
        names = network, network.partition(":")[0] + ":*"
        found = (
            kind for kind in self.kinds if (kind.x402_version, kind.scheme) == (VERSION, scheme)
        )
        return next((kind for kind in found if kind.network in names), None)


class Verified(Struct, frozen=True, rename="camel"):
    """The reply to `/verify`."""

    is_valid: bool
    invalid_reason: str | None = None


class Settlement(Struct, frozen=True, rename="camel"):
    """The reply to `/settle`.

    A failure does not prove that no money moved, and may name a transaction of another payment.
    """

    success: bool
    error_reason: str | None = None
    transaction: str | None = None
    network: str | None = None
    amount: str | None = None


def is_transaction(text: str) -> bool:
    """Whether the text could be a transaction hash, and is safe to store and to show."""
    return 0 < len(text) <= MAX_TRANSACTION_BYTES and text.isascii() and text.isalnum()


def request(payload: bytes, requirements: bytes) -> bytes:
    """Build the body of `/verify` or `/settle`. Both parts must be checked JSON objects."""
    form = b'{"x402Version":%d,"paymentPayload":%s,"paymentRequirements":%s}'
    return form % (VERSION, payload, requirements)
