"""`net.payments.quote.v1`: only the offer of a live reservation is quoted. Nothing is written."""

from collections import Counter, OrderedDict

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Owner
from tallynode.node.access.rules import WEAKER, may_pay
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider.store import AdmissionStore
from tallynode.node.settlement.x402.settler import X402Settler
from tallynode.wire import json_codec
from tallynode.wire.a2a import extensions
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.hashes import purchase_hash
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.payments import quote
from tallynode.wire.payments.quote import QuoteCall, QuoteReply, QuoteRequest
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import read_requirements
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response

# A quote lasts as long as its reservation, within these bounds. Net's signed authorizations end
# within an hour of the quote's issue, so a longer one would be no use.
SHORTEST_LIFE_NS = 60 * SECOND
LONGEST_LIFE_NS = 3000 * SECOND

# With the cap on one peer's reservations, this caps its quotes.
MAX_QUOTES_PER_RESERVATION = 16
_MAX_RESERVATIONS_REMEMBERED = 20_000
_UNRESERVED = "quote request names no reservation; prepare the task first"


class _Nonces:
    """The requests answered for each reservation, for as long as they could be replayed."""

    def __init__(self) -> None:
        self._seen: OrderedDict[str, dict[tuple[str, str], int]] = OrderedDict()

    def admit(self, purchase: str, request: QuoteRequest, now: int) -> str | None:
        seen = {n: until for n, until in self._seen.pop(purchase, {}).items() if until > now}
        self._seen[purchase] = seen
        if (request.caller, request.nonce) in seen:
            return "quote request nonce was already used"
        if len(seen) >= MAX_QUOTES_PER_RESERVATION:
            return quote.TOO_MANY
        seen[request.caller, request.nonce] = request.expires_at_ns + quote.CLOCK_SKEW_NS
        # Forgetting early is safe: a replay earns a second quote, and only one can be paid.
        while len(self._seen) > _MAX_RESERVATIONS_REMEMBERED or (
            max(next(iter(self._seen.values())).values()) <= now
        ):
            self._seen.popitem(last=False)
        return None

    def forget(self, purchase: str) -> None:
        self._seen.pop(purchase, None)


class Quotes:
    def __init__(
        self, identity: Identity, book: AdmissionStore, cashier: X402Settler, counters: Counter[str]
    ) -> None:
        self._identity = identity
        self._book = book
        self._cashier = cashier
        self._counters = counters
        self._nonces = _Nonces()
        self.forget = self._nonces.forget

    async def handle(self, request: Request) -> Response:
        try:
            call = json_codec.decode(request.body, QuoteCall)
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            return Response(STATUS_BAD_REQUEST, shorten(f"bad request body: {error}").encode())
        if self._book.stopping:
            return Response(BACKPRESSURE, b"this node is stopping; try again")
        try:
            if outage := await self._outage(call.template_b64):
                self._counters["refused_no_facilitator"] += 1
                return Response(BACKPRESSURE, shorten(f"{outage}; try again").encode())
            answer = self._quote(call, request)
        except Malformed as error:
            answer = str(error)
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")
        if isinstance(answer, str):
            # After a prepare in the same series, that one has been counted.
            self._counters["refused_quote"] += not (answer is _UNRESERVED and request.headers)
            return Response(STATUS_REFUSED, shorten(answer).encode())
        return Response(OK, json_codec.encode(QuoteReply(answer)))

    async def _outage(self, template: bytes) -> str | None:
        """Nobody is asked to sign a payment that could not be settled now."""
        if not self._cashier.is_real:
            return None
        wanted = read_requirements(template)
        if not self._cashier.takes(wanted.network):
            return None
        return await self._cashier.readiness.objection(wanted.network, wanted.asset)

    def _reservation(self, input_hash: str, caller: Request) -> Admission | None:
        if (task_id := extensions.header_text(caller.headers, extensions.TASK_HEADER)) is None:
            return self._book.read(lambda db: admissions.by_purchase(db, input_hash))
        it = self._book.get((Owner.peer(caller.peer), task_id))
        return it if it and it.commitment == input_hash and not it.restored else None

    def _quote(self, call: QuoteCall, caller: Request) -> bytes | str:
        """The signed quote, or the reason why there is none."""
        now = self._book.now()
        request = quote.read_request(call, self._identity.entity_id, now)
        it = self._reservation(request.input_hash or "", caller)
        if it is None or it.terms is None or it.terms.offer.pricing_terms is None:
            return _UNRESERVED
        if not may_pay(caller.trust, it):
            return WEAKER
        if it.phase is not Phase.RESERVED:
            return quote.SETTLING if it.phase is Phase.SETTLING else quote.PAID
        if it.expires_at <= now:
            return quote.LAPSED
        terms = read_terms(it.terms.offer.pricing_terms)
        if request.capability != terms.capability or call.template_b64 not in terms.accepts:
            return "quote request names a price or service that its reservation does not offer"
        if it.price is not None and not self._cashier.takes(it.price.network):
            return f"this node no longer takes payments on {it.price.network}; use a new task id"
        purchase = purchase_hash(it.admission_id, it.commitment)
        return self._nonces.admit(purchase, request, now) or quote.write_quote(
            self._identity,
            caller=request.caller,
            capability=terms.capability,
            input_hash=purchase,
            requirements=call.template_b64,
            registry=terms.asset_registry,
            issued_at_ns=now,
            expires_at_ns=min(
                max(it.expires_at, now + SHORTEST_LIFE_NS), now + LONGEST_LIFE_NS, it.kept_until
            ),
        )
