"""The signed request and the signed reply of the RPC service `net.payments.quote.v1`."""

from typing import Literal

from msgspec import Struct

from tallynode.wire import clocks
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import U64, Hex32
from tallynode.wire.payments.signing import digest, framed, sign_envelope, verify_envelope
from tallynode.wire.payments.terms import RegistryRef

SERVICE = "net.payments.quote.v1"

# Fixed by Net.
_SECOND = 10**9
_REQUEST_LIFE_NS = 30 * _SECOND
_MAX_REQUEST_LIFE_NS = 60 * _SECOND
_MAX_NONCE_BYTES = 128
CLOCK_SKEW_NS = 5 * _SECOND

# These refusals of a tallynode are temporary. A requester that gets one prepares the task again.
LAPSED = "this reservation has lapsed; prepare the task again"
SETTLING = "an earlier payment for this reservation is still being settled; try again"
PAID = "this reservation is already paid for"
TOO_MANY = "too many quotes for this reservation; try again in a minute"


class QuoteCall(Struct, frozen=True):
    """The request: a signed `QuoteRequest`, and the price that it asks to be quoted."""

    request_b64: bytes
    template_b64: bytes


class QuoteReply(Struct, frozen=True):
    """The reply, which holds a signed `Quote`."""

    quote_b64: bytes


class QuoteRequest(Struct, frozen=True, omit_defaults=True):
    """A requester's signed request for a quote. `input_hash` names the reservation."""

    object: Literal["net.payment.quote_request@1"]
    caller: Hex32
    provider: Hex32
    capability: str
    template_hash: str
    issued_at_ns: U64
    expires_at_ns: U64
    nonce: str
    input_hash: Hex32 | None = None


class Quote(Struct, frozen=True, omit_defaults=True):
    """A provider's signed price for one reservation and one caller."""

    object: Literal["net.payment.quote@1"]
    quote_id: Hex32
    provider: Hex32
    caller: Hex32
    capability: str
    requirements: bytes
    asset_registry: RegistryRef
    issued_at_ns: U64
    expires_at_ns: U64
    terms_hash: str
    input_hash: str | None = None


def write_request(
    caller: Identity,
    *,
    provider: str,
    capability: str,
    template: bytes,
    input_hash: str,
    nonce: str,
    now_ns: int,
) -> QuoteCall:
    request = QuoteRequest(
        object="net.payment.quote_request@1",
        caller=caller.entity_id.hex(),
        provider=provider,
        capability=capability,
        template_hash=digest(template),
        issued_at_ns=now_ns,
        expires_at_ns=now_ns + _REQUEST_LIFE_NS,
        nonce=nonce,
        input_hash=input_hash,
    )
    return QuoteCall(sign_envelope(request, caller), template)


def read_request(call: QuoteCall, provider: bytes, now_ns: int) -> QuoteRequest:
    """Check that a request is signed, current, addressed to `provider` and for this template."""
    request = verify_envelope(call.request_b64, QuoteRequest, "caller")
    if len(request.nonce.encode()) > _MAX_NONCE_BYTES:
        raise Malformed(f"quote request nonce is longer than {_MAX_NONCE_BYTES} bytes")
    if request.provider != provider.hex():
        raise Malformed("quote request is addressed to another provider")
    if request.template_hash != digest(call.template_b64):
        raise Malformed("quote request does not bind the template sent with it")
    if not 0 < request.expires_at_ns - request.issued_at_ns <= _MAX_REQUEST_LIFE_NS:
        raise Malformed("quote request must be valid for more than 0 s and at most 60 s")
    is_expired = now_ns >= request.expires_at_ns + CLOCK_SKEW_NS
    if is_expired or request.issued_at_ns > now_ns + CLOCK_SKEW_NS:
        cause = clocks.difference("the buyer", "the seller", (request.issued_at_ns - now_ns) / 1e9)
        raise Malformed(f"quote request {'expired' if is_expired else 'is not yet valid'}: {cause}")
    return request


def _terms_hash(
    capability: str, input_hash: str | None, requirements: bytes, registry: RegistryRef
) -> str:
    parts = (capability, input_hash or "", requirements, registry.version, registry.hash)
    return digest(b"net.payment.quote@1.terms_hash", framed("net.payment.quote@1", *parts))


def _quote_id(provider: str, caller: str, terms_hash: str, issued_at_ns: int) -> str:
    keys = bytes.fromhex(provider), bytes.fromhex(caller)
    issued = issued_at_ns.to_bytes(8, "little")
    return digest(b"net.payment.quote@1.quote_id", framed(*keys, terms_hash, issued))


def new_quote(
    provider: bytes,
    *,
    caller: str,
    capability: str,
    input_hash: str | None,
    requirements: bytes,
    registry: RegistryRef,
    issued_at_ns: int,
    expires_at_ns: int,
) -> Quote:
    """Return a quote that is ready to be signed by `sign_envelope`."""
    terms_hash = _terms_hash(capability, input_hash, requirements, registry)
    return Quote(
        object="net.payment.quote@1",
        quote_id=_quote_id(provider.hex(), caller, terms_hash, issued_at_ns),
        provider=provider.hex(),
        caller=caller,
        capability=capability,
        requirements=requirements,
        asset_registry=registry,
        issued_at_ns=issued_at_ns,
        expires_at_ns=expires_at_ns,
        terms_hash=terms_hash,
        input_hash=input_hash,
    )


def read_quote(data: bytes) -> Quote:
    """Check a quote's signature and hashes. The caller must check who its provider is."""
    quote = verify_envelope(data, Quote, "provider")
    terms_hash = _terms_hash(
        quote.capability, quote.input_hash, quote.requirements, quote.asset_registry
    )
    quote_id = _quote_id(quote.provider, quote.caller, terms_hash, quote.issued_at_ns)
    if (quote.terms_hash, quote.quote_id) != (terms_hash, quote_id):
        raise Malformed("the quote's id does not follow from its terms")
    if quote.expires_at_ns <= quote.issued_at_ns:
        raise Malformed("the quote expires before it is issued")
    return quote
