"""The bodies of a facilitator's `/supported`, `/verify` and `/settle`, in version 2 of x402."""

from typing import Any

from msgspec import Struct

VERSION = 2
MAX_TRANSACTION_BYTES = 128

# The reasons that facilitators give are an open set. Each tuple below holds the endings of those
# reasons that call for a special response. They come from Coinbase's API and the x402 package.

# The facilitator itself has failed, so the reason says nothing about the payment.
TEMPORARY_REASONS = (
    *("unexpected_verify_error", "unknown_error", "node_failure"),
    *("failed_to_check_nonce", "failed_to_get_balance", "failed_to_check_deployment"),
)
# Either the payment is invalid, or the facilitator's own RPC node has failed.
AMBIGUOUS_REASONS = ("failed_to_verify_signature", "simulation_failed")
# The settlement is under way. The same `/settle` is sent again to learn its outcome.
PENDING_REASONS = (
    *("settlement_pending", "duplicate_settlement"),
    *("confirmation_timed_out", "failed_to_get_receipt"),
)
BILLING_REQUIRED = "payment_method_required"
AMOUNT_TOO_LOW = "amount_too_low"
# The facilitator will never settle a transfer of this amount between these two addresses.
FINAL_REASONS = (AMOUNT_TOO_LOW, "self_send_not_allowed", "kyt_risk_detected", "_address_kyt")


class SupportedKind(Struct, frozen=True, rename="camel"):
    """One scheme on one network that a facilitator can settle."""

    x402_version: int
    scheme: str
    network: str
    extra: dict[str, Any] | None = None


class Supported(Struct, frozen=True):
    """The reply to `/supported`."""

    kinds: tuple[SupportedKind, ...]
    signers: dict[str, list[str]] | None = None  # The facilitator's addresses, by network.

    def kind(self, scheme: str, network: str) -> SupportedKind | None:
        """Find the entry for a network, which may be listed by its family, such as `eip155:*`."""
        found = (
            kind for kind in self.kinds if (kind.x402_version, kind.scheme) == (VERSION, scheme)
        )
        return next((kind for kind in found if kind.network in _names(network)), None)

    def fee_payers(self, scheme: str, network: str) -> list[str]:
        """List the addresses that may pay a transfer's fee, if the offer has to name one of them.

        A facilitator that has several suggests one at random, and lists them all as its signers.
        """
        kind = self.kind(scheme, network)
        if kind is None or "feePayer" not in (extra := kind.extra or {}):
            return []
        signers = self.signers or {}
        listed = (address for name in _names(network) for address in signers.get(name, ()))
        return [str(extra["feePayer"]), *listed]


def _names(network: str) -> tuple[str, str]:
    return network, network.partition(":")[0] + ":*"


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


class Failure(Struct, frozen=True, rename="camel"):
    """Any reply with an error status. Hosted facilitators put the reason in different members."""

    invalid_reason: str | None = None
    error_reason: str | None = None
    error_type: str | None = None
    error: Any = None
    transaction: str | None = None

    @property
    def reason(self) -> str | None:
        error = self.error if isinstance(self.error, str) else None
        return self.invalid_reason or self.error_reason or self.error_type or error


def is_transaction(text: str) -> bool:
    """Whether the text could be a transaction hash, and is safe to store and to show."""
    return 0 < len(text) <= MAX_TRANSACTION_BYTES and text.isascii() and text.isalnum()


def request(payload: bytes, requirements: bytes) -> bytes:
    """Build the body of `/verify` or `/settle`. Both parts must be checked JSON objects."""
    form = b'{"x402Version":%d,"paymentPayload":%s,"paymentRequirements":%s}'
    return form % (VERSION, payload, requirements)
