"""The RPC service `net.payments.quote.v1`, which signs a price for a live reservation."""

from collections import Counter, OrderedDict

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Owner
from tallynode.node.access.guard import Access
from tallynode.node.access.rules import REVOKED, payer_refusal
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider.store import AdmissionStore
from tallynode.node.settlement.settler import Settlers
from tallynode.wire import json_codec
from tallynode.wire.a2a import extensions
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.hashes import purchase_hash
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import quote
from tallynode.wire.payments.quote import Quote, QuoteCall, QuoteReply, QuoteRequest
from tallynode.wire.payments.signing import sign_envelope
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response

# A quote lasts as long as its reservation, within these bounds. The authorizations that Net signs
# expire within an hour of the quote's issue, so a longer quote could not be paid.
SHORTEST_LIFE_NS = 60 * SECOND
LONGEST_LIFE_NS = 3000 * SECOND

# Together with the limit on one peer's reservations, this limits the quotes that a peer can get.
MAX_QUOTES_PER_RESERVATION = 16
_MAX_RESERVATIONS_REMEMBERED = 20_000
_MAX_QUOTES_REMEMBERED = 512
_UNRESERVED = "quote request names no reservation; prepare the task first"


class _SeenRequests:
    """The quote requests answered for each reservation, for as long as they could be replayed."""

    def __init__(self) -> None:
        # For each purchase hash, least recently used first: when each (caller, nonce) expires.
        self._seen: OrderedDict[str, dict[tuple[str, str], int]] = OrderedDict()

    def admit(self, purchase: str, request: QuoteRequest, now: int) -> str | None:
        """Remember a request, or return the reason for refusing it."""
        earlier = self._seen.pop(purchase, {})
        self._seen[purchase] = seen = {key: until for key, until in earlier.items() if until > now}
        if (request.caller, request.nonce) in seen:
            return "quote request nonce was already used"
        if len(seen) >= MAX_QUOTES_PER_RESERVATION:
            return quote.TOO_MANY
        seen[request.caller, request.nonce] = request.expires_at_ns + quote.CLOCK_SKEW_NS
        # Forgetting a request early is safe. A replay then gets a second quote, but only one quote
        # for a reservation can be paid.
        while len(self._seen) > _MAX_RESERVATIONS_REMEMBERED or self._oldest_expiry() <= now:
            self._seen.popitem(last=False)
        return None

    def _oldest_expiry(self) -> int:
        return max(next(iter(self._seen.values())).values())

    def forget(self, purchase: str) -> None:
        self._seen.pop(purchase, None)


class QuoteService:
    """Answers `net.payments.quote.v1`. A quote is signed, and nothing is written to the journal."""

    def __init__(
        self,
        identity: Identity,
        store: AdmissionStore,
        settlers: Settlers,
        access: Access,
        counters: Counter[str],
    ) -> None:
        self._identity = identity
        self._store = store
        self._settlers = settlers
        self._access = access
        self._counters = counters
        self._requests = _SeenRequests()
        self._issued: dict[bytes, Quote] = {}  # The latest quotes that have not come back yet.

    async def handle(self, request: Request) -> Response:
        try:
            call = json_codec.decode(request.body, QuoteCall)
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            return Response(STATUS_BAD_REQUEST, shorten(f"bad request body: {error}").encode())
        if self._store.stopping:
            return Response(BACKPRESSURE, b"this node is stopping; try again")
        try:
            # Nobody is asked to sign a payment that could not be settled now.
            if outage := await self._settlers.configured.quote_objection(call.template_b64):
                self._counters["refused_no_facilitator"] += 1
                return Response(BACKPRESSURE, shorten(f"{outage}; try again").encode())
            answer = self._quote(call, request)
        except Malformed as error:
            answer = str(error)
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")
        if isinstance(answer, str):
            # A request with headers follows a prepare in the same series of calls. If there is no
            # reservation, the refusal of that prepare has been counted already.
            if not (answer is _UNRESERVED and request.headers):
                self._counters["refused_quote"] += 1
            return Response(STATUS_REFUSED, shorten(answer).encode())
        return Response(OK, json_codec.encode(QuoteReply(answer)))

    def read(self, signed: bytes) -> Quote:
        """Read the quote of a payment. One that this process has just signed needs no check."""
        return self._issued.pop(signed, None) or quote.read_quote(signed)

    def forget_requests(self, purchase: str) -> None:
        """Free the memory of a reservation's quote requests, once the reservation has a payment."""
        self._requests.forget(purchase)

    def _find_reservation(self, input_hash: str, request: Request) -> Admission | None:
        """Find the reservation by its purchase hash, or by the task id in a header.

        A requester that sends prepare and quote together cannot know the purchase hash yet. It
        signs the commitment instead, and names the task in a header.
        """
        if (task_id := extensions.header_text(request.headers, extensions.TASK_HEADER)) is None:
            return self._store.read(lambda db: admissions.by_purchase(db, input_hash))
        admission = self._store.get((Owner.peer(request.peer), task_id))
        if admission is None or admission.commitment != input_hash or admission.restored:
            return None
        return admission

    def _quote(self, call: QuoteCall, request: Request) -> bytes | str:
        """Return the signed quote, or the reason for refusing one."""
        now = self._store.now()
        asked = quote.read_request(call, self._identity.entity_id, now)
        admission = self._find_reservation(asked.input_hash or "", request)
        if admission is None or admission.terms is None:
            return _UNRESERVED
        if (pricing_terms := admission.terms.offer.pricing_terms) is None:
            return _UNRESERVED
        if refusal := payer_refusal(request.trust, asked.caller, admission):
            return refusal
        if self._access.is_revoked(admission):
            return REVOKED
        if admission.phase is not Phase.RESERVED:
            return quote.SETTLING if admission.phase is Phase.SETTLING else quote.PAID
        if admission.expires_at <= now:
            return quote.LAPSED
        terms = read_terms(pricing_terms)
        if asked.capability != terms.capability or call.template_b64 not in terms.accepts:
            return "quote request names a price or service that its reservation does not offer"
        # A reservation keeps its offer, even one that was made before `settlement` was changed.
        price = admission.price
        if price is not None and not self._settlers.configured.handles(price.network):
            return f"this node no longer takes payments on {price.network}; use a new task id"
        purchase = purchase_hash(admission.admission_id, admission.commitment)
        if refusal := self._requests.admit(purchase, asked, now):
            return refusal
        wanted_expiry = max(admission.expires_at, now + SHORTEST_LIFE_NS)
        issued = quote.new_quote(
            self._identity.entity_id,
            caller=asked.caller,
            capability=terms.capability,
            input_hash=purchase,
            requirements=call.template_b64,
            registry=terms.asset_registry,
            issued_at_ns=now,
            expires_at_ns=min(wanted_expiry, now + LONGEST_LIFE_NS, admission.kept_until),
        )
        signed = sign_envelope(issued, self._identity)
        self._issued[signed] = issued
        if len(self._issued) > _MAX_QUOTES_REMEMBERED:
            del self._issued[next(iter(self._issued))]
        return signed
