"""Sales to wallets: the admissions behind the paywall. `node/paywall` speaks the HTTP.

A request over HTTP carries its input and its payment together, so this module takes the steps that
a requester takes on the mesh. It verifies the payment, commits the reservation and the payment in
one transaction, and submits the task once the payment has settled, whether or not the client is
still there.

Settlement publishes a payment, so a payment proves nothing about who sends it. A request is a
repeat of an earlier one only if it also has that request's input, and its identifier if it had one.
"""

import hmac
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio
from attrs import evolve, frozen
from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.config.paywall import is_sold_over_http
from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Key, Payment, Phase, Terms
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.values import SECOND, Money, Owner
from tallynode.node.artifacts.tasks import TaskFiles
from tallynode.node.chain.clients import token_of
from tallynode.node.chain.wallet import signer_of
from tallynode.node.executors.launcher import NoAnswer
from tallynode.node.provider import events as on
from tallynode.node.provider import pricing
from tallynode.node.provider.admission import AdmissionControl
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.health import Unhealthy
from tallynode.node.provider.inputs import InputChecker
from tallynode.node.provider.lifecycle import AWAITING_SUBMIT, SETTLING_GRACE_NS
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.provider.transfers import Transfers
from tallynode.node.settlement.settler import Settlers, Undecided
from tallynode.node.support.aio import backoff
from tallynode.node.support.errors import Refused
from tallynode.wire import json_codec
from tallynode.wire.a2a.documents import Brief, Busy, Rejected, capability
from tallynode.wire.a2a.reasons import INVALID_INPUT
from tallynode.wire.artifacts import fit_brief, inputs_of, same_inputs
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import evm, exact, http, mock
from tallynode.wire.payments.proof import Proof
from tallynode.wire.payments.rates import has_rates
from tallynode.wire.payments.signing import digest
from tallynode.wire.payments.terms import read_terms
from tallynode.wire.payments.x402 import Payload, Requirements, read_requirements

# These are the codes of the refusals that a client can act on.
PAYMENT_REFUSED = "payment_refused"
CONFLICT = "conflict"
BUSY = "busy"

_LONGEST_SUBMIT_PAUSE_SECS = 2.0
# All unpaid requests share one turn at the schema check, so that they cannot delay those who pay.
_ANONYMOUS = Owner("wallet", b"")


@frozen
class WebPayment:
    """A payment as an HTTP client has presented it. Nothing about it is verified yet."""

    payload: Payload
    owner: Owner
    replay_key: str
    identifier: str | None

    @property
    def quote_id(self) -> str:
        return http.quote_id(self.replay_key)

    @property
    def key(self) -> Key:
        """The task id is a hash, because task ids are logged and an identifier is a secret."""
        if self.identifier is None:
            return self.owner, f"payment-{self.quote_id[:32]}"
        hashed = digest(b"tally.paywall.task@1", self.owner.id, self.identifier.encode())
        return self.owner, f"id-{hashed[:32]}"


@frozen
class WebOffer:
    """What one input costs at one service. Each price is encoded as x402 requirements."""

    brief: Brief  # The brief holds the whole prompt, and a task id that stands for any.
    terms: Terms
    prices: tuple[bytes, ...]
    schema: str | None


class WebSales:
    """Takes the payments of wallets, and starts their tasks."""

    def __init__(
        self,
        *,
        nursery: trio.Nursery,
        config: Callable[[], Config],
        store: AdmissionStore,
        catalog: Catalog,
        admission: AdmissionControl,
        inputs: InputChecker,
        files: TaskFiles,
        settlers: Settlers,
        transfers: Transfers,
    ) -> None:
        self._nursery = nursery
        self._config = config
        self._store = store
        self._catalog = catalog
        self._admission = admission
        self._inputs = inputs
        self._files = files
        self._settlers = settlers
        self._transfers = transfers
        self._submitting: set[Key] = set()
        self._changed: dict[Key, set[trio.Event]] = {}

    def read_payment(self, signature: http.PaymentSignature) -> WebPayment:
        """Raises Malformed."""
        accepted = json_codec.convert(signature.accepted, Requirements)
        payload = Payload(2, accepted, signature.payload)
        if accepted.network == mock.NETWORK:  # Mock money has no wallets, so any name will do.
            name = json_codec.canonical(signature.payload.get("mock_authorization"))
            address = digest(b"tally.paywall.mock_wallet@1", name)[:40]
        elif exact.is_eip3009(accepted):
            address = evm.read_authorization(payload).payer[2:]
        else:
            raise Malformed("the paywall takes only EIP-3009 authorizations")
        replay_key = self._settlers.for_network(accepted.network).replay_key(payload)
        owner = Owner("wallet", bytes.fromhex(address))
        return WebPayment(payload, owner, replay_key, http.identifier_in(signature))

    async def offer(self, service: str, prompt: str) -> WebOffer:
        """Return the prices of an input, and the schema. Nothing is written. Raises Refused."""
        terms = self._catalog.described[service]
        spec, bounds = terms.executor_spec, terms.offer.bounds
        limit = max(bounds.max_prompt_bytes, spec.max_long_prompt_bytes)
        if (size := len(prompt.encode())) > limit:
            raise Refused("too_large", f"this service takes an input of at most {limit} bytes")
        try:
            schema = await self._inputs.schema(terms)
        except NoAnswer as error:
            raise Refused(BUSY, str(error)) from None
        if has_rates(terms.offer.pricing_terms):
            if isinstance(priced := pricing.terms_for_input(terms, size, by_rate=True), str):
                raise Refused("rejected", priced)
            terms = priced
        brief = Brief("-", prompt, service=service, revision=terms.offer.revision)
        templates = read_terms(terms.offer.pricing_terms or "").accepts
        prices = (t for t in templates if is_sold_over_http(read_requirements(t).network))
        return WebOffer(brief, terms, tuple(prices), schema)

    async def require_valid_input(self, offer: WebOffer, owner: Owner = _ANONYMOUS) -> None:
        """Check an input against the schema, in the turn of `owner`. Raises Refused."""
        if offer.schema is None:
            return
        service, prompt = offer.terms.offer.service_id, offer.brief.prompt
        try:
            objection = await self._inputs.objection(owner, service, offer.schema, prompt, ())
        except NoAnswer as error:
            raise Refused(BUSY, str(error)) from None
        if objection is not None:
            raise Refused("invalid_input", objection)

    async def repeated(self, payment: WebPayment, service: str, prompt: str) -> Admission | None:
        """Return the admission that this request repeats, or None if the request is new.

        Raises Refused if the payment or the identifier belongs to another request.
        """
        paid = self._store.read(lambda db: admissions.by_replay_key(db, payment.replay_key))
        known = paid or self._store.get(payment.key)
        if known is None or (stored := known.payment) is None:
            return None
        conflict = Refused(CONFLICT, "this payment or identifier was used for another request")
        if known.key not in (payment.key, evolve(payment, identifier=None).key):
            raise conflict
        first = json_codec.decode(stored.payload, Payload)
        if first.payload != payment.payload.payload:
            await self._require_same_payer(payment, first)
        if known.brief is None:
            return known  # The task is retired, so there is no result to protect.
        if known.service != service or not same_inputs(known.brief, Brief("", prompt)):
            raise conflict
        return known

    async def buy(self, payment: WebPayment, offer: WebOffer, listing: dict[str, object]) -> None:
        """Verify a new payment, and commit its admission. Raises Refused.

        `listing` is a JSON object whose members are sent to the facilitator beside the payment.
        """
        offered = self._payment_record(payment, offer, listing)
        await self._require_valid(offered.payload, offered.requirements)
        owner, task_id = payment.key
        brief = fit_brief(replace(offer.brief, task_id=task_id), offer.terms.offer.bounds)
        if inputs_of(brief):  # A long input is stored before `prepare` checks it.
            await self.require_valid_input(offer, owner)
        await self._admission.release(payment.key)  # A declined payment may have left this behind.
        try:
            await self._files.keep_prompt(owner, brief, offer.terms, offer.brief.prompt)
        except Refused as error:
            raise Refused(BUSY, "the provider has no room for the input; try again") from error
        reply = await self._admission.prepare(
            owner, None, brief, by_rate=True, on_reserved=partial(self._pay, offered)
        )
        if isinstance(reply, Busy):
            raise Refused(BUSY, "the service has no free slot for this buyer; try again")
        if isinstance(reply, Rejected):
            is_down = reply.reason == str(Unhealthy(offer.terms.offer.service_id))
            code = "invalid_input" if reply.reason.startswith(INVALID_INPUT) else "rejected"
            raise Refused(BUSY if is_down else code, reply.reason)

    def _payment_record(
        self, payment: WebPayment, offer: WebOffer, listing: dict[str, object]
    ) -> Payment:
        for price in offer.prices:
            required = read_requirements(price)
            if _is_same_price(payment.payload.accepted, required):
                break
        else:
            raise Refused(PAYMENT_REFUSED, "the payment is not for any of the prices of this input")
        members = {"x402Version": 2, "accepted": required, "payload": payment.payload.payload}
        now = self._store.now()
        offered = Payment(
            state="settling",
            quote_id=payment.quote_id,
            payer=payment.owner.id.rjust(32, b"\0"),
            capability=capability(self._config().identity.node_id, offer.terms.offer.service_id),
            price=Money(required.network, required.asset, required.amount),
            paid_at=now,
            requirements=price,
            payload=json_codec.encode(members | listing),
            replay_key=payment.replay_key,
            overdue_at=now + SETTLING_GRACE_NS,
            trusts_chain=True,
        )
        accepted = self._settlers.for_network(required.network).accept(offered, has_arrived=False)
        if isinstance(accepted, str):
            raise Refused(PAYMENT_REFUSED, accepted)
        return accepted

    async def _require_valid(self, payload: bytes, requirements: bytes) -> None:
        """Ask the facilitator before anything is written, so a forged payment holds no slot."""
        settler = self._settlers.for_network(read_requirements(requirements).network)
        unavailable = Refused(BUSY, "the provider cannot settle payments now; try again")
        if await settler.quote_objection(requirements):
            raise unavailable
        try:
            objection = await settler.verify(payload, requirements)
        except Undecided:
            raise unavailable from None
        if objection is not None:
            raise Refused(PAYMENT_REFUSED, f"the facilitator refuses the payment: {objection}")

    async def _require_same_payer(self, payment: WebPayment, first: Payload) -> None:
        """Check that a second payment, which is never settled, was signed by the first's payer."""
        offered, terms = payment.payload, first.accepted
        if not _is_same_price(replace(offered.accepted, amount=terms.amount), terms):
            raise Refused(CONFLICT, "this identifier was used with another asset or payee")
        if terms.network == mock.NETWORK:
            return
        if objection := exact.objection(offered, self._store.now() // SECOND):
            raise Refused(PAYMENT_REFUSED, objection)
        # The facilitator is asked only about a contract wallet's signature, because it would also
        # refuse a payer whom the first payment has left without funds.
        if asset := self._config().assets.find(terms.network, terms.asset):
            with suppress(ValueError):
                signature = bytes.fromhex(str(offered.payload["signature"]).removeprefix("0x"))
                authorization = evm.read_authorization(offered)
                signer = signer_of(token_of(asset), authorization, signature)
                if signer and evm.same(signer, authorization.payer):
                    return
        required = replace(terms, amount=offered.accepted.amount)
        payload = json_codec.encode(replace(offered, accepted=required))
        await self._require_valid(payload, json_codec.encode(required))

    def _pay(self, offered: Payment, transaction: Transaction, admission: Admission) -> None:
        """Add the payment to its reservation. An error rolls the reservation back too."""
        if admission.phase is not Phase.RESERVED:
            return  # A request that ran at the same time has paid.
        if admissions.is_consumed(transaction.db, offered.replay_key or ""):
            raise Refused(CONFLICT, "this payment was used for another request")
        if self._transfers.is_settling(offered.quote_id):  # It was declined a moment ago.
            raise Refused(BUSY, "this payment is being declined; try again")
        if admission.terms is None or offered.price not in admission.terms.prices:
            raise Refused(PAYMENT_REFUSED, "the price has just changed")
        transaction.apply(admission, on.Pay(offered))

    # The address of a task.

    def token_of(self, admission: Admission) -> str:
        """Return the secret that gives access to a task. Only this node can derive the secret."""
        quote_id = admission.payment.quote_id if admission.payment else ""
        message = f"tally.paywall.token@1 {quote_id} {admission.admission_id}"
        signature = self._config().identity.sign(message.encode())
        return quote_id + digest(b"tally.paywall.token@1", signature)[:32]

    def find(self, token: str) -> Admission | None:
        admission = self._store.read(lambda db: admissions.by_quote(db, token[:-32]))
        if admission is None or admission.owner.kind != "wallet":
            return None
        is_right = hmac.compare_digest(token.encode(), self.token_of(admission).encode())
        return admission if is_right else None

    async def wait_until(
        self, admission: Admission, is_done: Callable[[Admission], bool], secs: float
    ) -> Admission | None:
        """Return the admission once it is done or `secs` have passed, or None if it is declined."""
        key, deadline = admission.key, trio.current_time() + secs
        while True:
            current = self._store.get(key)
            if not (current and current.payment and current.admission_id == admission.admission_id):
                return None
            if is_done(current) or trio.current_time() >= deadline:
                return current
            waiters = self._changed.setdefault(key, set())
            waiters.add(changed := trio.Event())
            try:
                with trio.move_on_at(deadline):
                    await changed.wait()
            finally:
                waiters.remove(changed)
                if not waiters:
                    del self._changed[key]

    # The steps that a requester would take on the mesh.

    def resume(self) -> None:
        """Submit the paid tasks that a stop or a failed commit has left unstarted."""
        for admission in self._store.read(admissions.unstarted_of_wallets):
            self.admission_changed(admission)

    def admission_changed(self, admission: Admission) -> None:
        """Call this after each change to a wallet's admission is on disk."""
        key = admission.key
        for changed in self._changed.get(key, ()):
            changed.set()
        if admission.phase in AWAITING_SUBMIT and key not in self._submitting:
            self._submitting.add(key)
            self._nursery.start_soon(self._submit, key)
        elif admission.phase is Phase.RESERVED and len(admission.history) > 1:
            self._nursery.start_soon(self._release, key)  # The payment was declined.

    async def _submit(self, key: Key) -> None:
        """Repeat the submit until the task has a slot, or has been refunded or resolved."""
        for pause in backoff(0.05, _LONGEST_SUBMIT_PAUSE_SECS):
            with suppress(JournalUnavailable, Refused):
                paid = self._store.get(key)
                if not (paid and paid.phase in AWAITING_SUBMIT and paid.brief and paid.payment):
                    break
                proof = Proof(paid.payment.quote_id, None)
                await self._admission.submit(paid.owner, None, paid.brief, proof)
            await trio.sleep(pause)
        self._submitting.remove(key)

    async def _release(self, key: Key) -> None:
        with suppress(JournalUnavailable):  # The reservation then lapses by itself.
            await self._admission.release(key)


def _is_same_price(accepted: Requirements, required: Requirements) -> bool:
    """Compare what moves the money. Clients differ in how they repeat the other members."""

    def essence(price: Requirements) -> tuple[str, ...]:
        return price.scheme, price.network, price.amount, price.asset.lower(), price.pay_to.lower()

    return essence(accepted) == essence(required)
