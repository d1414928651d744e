"""The steps of an order: prepare, purchase, submit, status and cancel.

Each step may be repeated, or cut short by a crash, at any point. A step that fails returns the
order with the cause in its `refusal`.

`purchase` and `submit` perform only their own step, as the operator's `order` commands require.
The driver calls `purchase_and_start` and `start`, which go as far as one round trip allows.
For an order that `fetch` began, each step leaves its request to `web/steps.py`.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio
from attrs import Factory, define, frozen
from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.database import Db
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.orders import (
    IN_DOUBT,
    SETTLED,
    Approval,
    Key,
    Order,
    OrderPhase,
    Quoted,
    Refusal,
)
from tallynode.node.artifacts.quota import CROWDED
from tallynode.node.artifacts.upload import Uploader
from tallynode.node.requester import checks, events, lifecycle, refusals, spend_policy
from tallynode.node.requester.payer import Payer
from tallynode.node.requester.prepaid.balances import Balances
from tallynode.node.requester.provider_client import (
    Proposal,
    ProviderClient,
    ProviderClients,
    StatusReport,
    SubmitOutcome,
)
from tallynode.node.requester.reconcile import Reconciler
from tallynode.node.requester.refusals import (
    BUSY,
    UNREACHABLE,
    StepError,
    permanent_error,
    retryable_error,
)
from tallynode.node.requester.store import OrderStore
from tallynode.node.requester.waiting import WaitingPurchases
from tallynode.node.requester.web.steps import WebSteps
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief, Offer, State, tool_id
from tallynode.wire.a2a.live import MAX_REPLY_BYTES
from tallynode.wire.artifacts import fit_brief, inputs_of, same_inputs
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import funding, prepaid, rates
from tallynode.wire.payments.pay import Served
from tallynode.wire.payments.proof import Proof

_FORGOTTEN = Refusal("forgotten", "the provider no longer knows this task", False)

_SendPayment = Callable[[ProviderClient, Order, Quoted], Awaitable[tuple[Served, SubmitOutcome]]]
_SendSubmit = Callable[[ProviderClient, Brief, Proof], Awaitable[SubmitOutcome]]


@frozen
class _Attempt:
    """The circumstances of one attempt to prepare an order."""

    drive: events.Drive | None  # This is None unless `buy` makes the attempt.
    known: Order | None
    start_driving: bool

    @property
    def approval(self) -> Approval | None:
        return self.known.approval if self.known else None

    @property
    def is_direct(self) -> bool:
        """Whether a prepaid voucher is sent without first reserving a slot, which saves a call."""
        return self.start_driving and self.known is None


@define
class _CatalogRead:
    """One read of a provider's catalog. If its reader is cancelled, it ends with no outcome."""

    ended: trio.Event = Factory(trio.Event)
    answered: bool = False
    offers: list[Offer] | None = None
    error: StepError | None = None


class Steps:
    """Performs one step of an order at a time, and commits what came of the step."""

    def __init__(
        self,
        config: Callable[[], Config],
        orders: OrderStore,
        providers: ProviderClients,
        uploader: Uploader,
        payer: Payer,
        reconciler: Reconciler,
        waiting: WaitingPurchases,
        web: WebSteps,
        balances: Balances,
    ) -> None:
        self._config = config
        self._identity = config().identity
        self._orders = orders
        self._providers = providers
        self._uploader = uploader
        self._payer = payer
        self._reconciler = reconciler
        self._waiting = waiting
        self._web = web
        self._balances = balances
        self._uploads: dict[Key, trio.CancelScope] = {}
        self._catalog_reads: dict[int, _CatalogRead] = {}

    # Prepare: find the offer, upload the inputs, reserve a slot and get a quote. No money moves.

    async def prepare(
        self,
        provider: int,
        wanted: Brief,
        drive: events.Drive | None = None,
        *,
        start_driving: bool = True,
        only_if_driven: bool = False,
    ) -> Order:
        """Prepare a new order, or prepare again an order that was refused or whose quote expired.

        If the first attempt is refused before any upload, nothing is stored, and the order that is
        returned only reports the refusal. `drive` is given by `buy`. Without `start_driving`, the
        price is checked against the cap in `drive`, but a new order is not handed to the driver.
        """
        key = provider, wanted.task_id
        async with self._orders.lock(key):
            known = self._orders.find(key)
            if known is not None and not await self.discard_if_replaced(known, wanted):
                require_same_work(known, wanted)
                if (only_if_driven and not known.driven) or not self._needs_preparing(known):
                    return known
                if known.web is not None:
                    return await self._web.prepare(known)
            else:
                known = None
            with self._balances.releasing(key):
                return await self._prepare(provider, wanted, _Attempt(drive, known, start_driving))

    async def discard_if_replaced(self, order: Order, wanted: Brief) -> bool:
        """Delete an order whose voucher was refused, if other work is wanted under its task id."""
        if not lifecycle.is_replaceable(order) or _is_same_work(order, wanted):
            return False
        return await self._orders.discard(order)

    async def _prepare(self, provider: int, wanted: Brief, attempt: _Attempt) -> Order:
        key, drive = (provider, wanted.task_id), attempt.drive
        try:
            prepared = await self._negotiate(provider, wanted, attempt)
        except StepError as error:
            refusal = self._providers.get(provider).naming_clocks(error.refusal)
            if attempt.known is not None or self._orders.find(key) is not None:
                return await self._orders.apply(key, events.AttemptRefused(refusal))
            return Order(
                provider=provider,
                brief=wanted,
                phase=OrderPhase.REFUSED,
                refusal=refusal,
                updated_at=self._orders.now(),
            )

        def record(db: Db, stored: Order | None, now: int) -> Order:
            if stored is None:
                return lifecycle.begin(
                    provider, prepared, drive if attempt.start_driving else None, now
                )
            return lifecycle.step(stored, prepared, now)

        def reserve_spend_if_driven(db: Db, order: Order, now: int) -> Order:
            """Save a disk sync by reserving the price in the write that stores the quote."""
            return self._reserve_spend(db, order, now) if order.driven and drive else order

        def wait_if_overtaking(db: Db, order: Order, now: int) -> Order:
            """Free work asks for its slot with the submit, which must wait for its turn."""
            is_free = order.driven and order.offer is not None and order.quoted is None
            if is_free and self._waiting.would_overtake(key, order.brief.service):
                return lifecycle.step(order, events.Stalled(refusals.BEHIND_OTHERS), now)
            return order

        return await self._orders.upsert(key, record, reserve_spend_if_driven, wait_if_overtaking)

    async def store_waiting(
        self,
        provider: int,
        wanted: Brief,
        drive: events.Drive,
        busy: Refusal | None = None,
        *,
        driven: bool = True,
        began_at: int | None = None,
    ) -> Order:
        """Store an order that has no slot yet, so that it survives a restart. Raises Refused."""
        if wanted.service in prepaid.BUILT_IN_SERVICES:
            raise Refused("no_such_service", reasons.no_service(wanted.service))
        brief = fit_brief(wanted, None)
        await self._uploader.keep_inputs(brief, wanted.prompt)

        def record(db: Db, stored: Order | None, now: int) -> Order:
            if stored is not None:
                require_same_work(stored, wanted)
            return stored or lifecycle.begin_waiting(
                provider, brief, drive, busy, began_at or now, driven=driven
            )

        return await self._orders.upsert((provider, wanted.task_id), record)

    async def describe(self, provider: int) -> list[Offer] | None:
        """Read a provider's catalog. Calls that overlap share one read, and also its deadline."""
        while (read := self._catalog_reads.get(provider)) is not None:
            await read.ended.wait()
            if read.error is not None:
                raise StepError(read.error.refusal, sent=read.error.sent)
            if read.answered:
                return read.offers
        read = self._catalog_reads[provider] = _CatalogRead()
        try:
            read.offers = await self._providers.get(provider).describe()
            read.answered = True
        except StepError as error:
            read.error = error
            raise
        finally:
            del self._catalog_reads[provider]
            read.ended.set()
        return read.offers

    def _needs_preparing(self, order: Order) -> bool:
        now = self._orders.now()
        if order.restored:
            raise lifecycle.restored_error()
        if order.live_until is not None:
            raise lifecycle.payment_live_error(order.live_until, now)
        expired = order.quoted is not None and now >= order.quoted.expires_at
        if order.phase is OrderPhase.PREPARED:
            return expired
        return order.phase in (OrderPhase.WAITING, OrderPhase.REFUSED)

    async def _negotiate(self, provider: int, wanted: Brief, attempt: _Attempt) -> events.Prepared:
        """Find the offer for the work, and reserve a slot on its terms. Raises StepError."""
        if provider in self._config().denied_providers:
            raise StepError(refusals.PROVIDER_DENIED, sent=False)
        checks.require_valid_brief(fit_brief(wanted, None), None)
        await self._providers.get(provider).require_acceptable()
        client, known = self._providers.get(provider), attempt.known
        if wanted.service in prepaid.BUILT_IN_SERVICES and not (known and known.is_top_up):
            raise permanent_error("no_such_service", reasons.no_service(wanted.service))
        if known is not None and known.offer is not None:
            # A provider that still has the reservation honours it on the terms that it was made on.
            try:
                return await self._reserve(client, known.brief, known.offer, attempt)
            except StepError as error:
                if error.refusal.retryable:
                    raise
        if known is not None and known.is_top_up:
            top_up_offer = await client.top_up_offer(known.brief)
            checks.require_funding_offer(top_up_offer, known.brief)
            return await self._reserve(client, known.brief, top_up_offer, attempt)
        if wanted.service == funding.SERVICE_ID and wanted.revision is not None:
            deposit = funding.FundingRequest(wanted.prompt, wanted.revision)
            funding_offer = await client.funding_offer(deposit)
            checks.require_funding_offer(funding_offer, wanted)
            return await self._reserve(client, wanted, funding_offer, attempt)
        if known is None:
            propose = partial(self._propose, client, attempt=attempt)
            if prepared := await client.prepare_repeat(wanted, propose):
                return prepared

        offers = await self.describe(provider)
        # On first contact, only reading the catalog has shown which kind of provider this is.
        client = self._providers.get(provider)
        if offers is None:
            return await self._prepare_without_catalog(client, wanted)
        offer = next((offer for offer in offers if offer.service_id == wanted.service), None)
        if offer is None:
            raise permanent_error("no_such_service", reasons.no_service(wanted.service))
        if offer.pricing_terms is not None:
            client.remember(offer)
        # The stored brief is preferred, because an imported order may have references and tags.
        work = known.brief if known else wanted
        brief = replace(work, service=offer.service_id, revision=offer.revision)
        return await self._reserve(client, brief, offer, attempt)

    async def _prepare_without_catalog(
        self, client: ProviderClient, wanted: Brief
    ) -> events.Prepared:
        await self._fit(client.node_id, wanted, None)
        # A node that is still starting has no catalog either. Only an answer to this call shows
        # that the node serves plain tasks.
        record = await client.status(wanted.task_id)
        if record is not None and record.brief != wanted:
            raise refusals.from_reason(reasons.id_reused(wanted.task_id))
        return events.Prepared(wanted, None, None)

    async def _reserve(
        self, client: ProviderClient, wanted: Brief, offer: Offer, attempt: _Attempt
    ) -> events.Prepared:
        provider = client.node_id
        if offer.pricing_terms is not None:
            proposal = await self._propose(client, wanted, offer, attempt)
            if isinstance(proposal, events.Prepared):
                return proposal
            return await client.reserve_and_quote(proposal)
        brief = await self._fit(provider, wanted, offer)
        await self._upload(provider, brief, wanted, attempt.drive)
        # `buy` submits free work at once, and a submit makes the same checks as a prepare.
        if attempt.drive is None:
            await client.reserve_without_quote(brief, offer)
        return events.Prepared(brief, offer, None)

    async def _propose(
        self, client: ProviderClient, wanted: Brief, offer: Offer, attempt: _Attempt
    ) -> Proposal | events.Prepared:
        """Choose one of a priced offer's prices, and upload the inputs.

        If a prepaid balance can pay that price, return the order as prepared with a voucher.
        """
        provider, drive, config = client.node_id, attempt.drive, self._config()
        brief = await self._fit(provider, wanted, offer)
        priced = self.offer_for_input(offer, wanted)
        if brief.service == prepaid.TOP_UP:  # `reserve_spend` checks a top-up against its limits.
            option = spend_policy.top_up_price(config, provider, brief, priced)
            return Proposal(brief, priced, option, described=offer)
        option, refusal = self._orders.read(
            partial(
                spend_policy.choose_price,
                config=config,
                provider=provider,
                pricing_terms=priced.pricing_terms or "",
                cap=drive.max_price if drive else None,
                approval=attempt.approval,
                now=self._orders.now(),
                task_id=wanted.task_id,
            )
        )
        if drive and refusal:  # Do not occupy the provider's slot for work that we will not pay.
            raise StepError(refusal)
        await self._upload(provider, brief, wanted, drive)
        self._require_turn(provider, brief)
        proposal = Proposal(brief, priced, option, described=offer)
        if drive is None or brief.service == funding.SERVICE_ID:
            return proposal
        voucher = await self._balances.voucher_for(provider, proposal, attempt.approval)
        if voucher is None:
            return proposal
        if not attempt.is_direct:
            await client.reserve_without_quote(brief, priced, proposal.headers)
        return events.Prepared(brief, priced, voucher)

    def offer_for_input(self, offer: Offer, wanted: Brief) -> Offer:
        """Return the offer with the amounts that its rates give for the work. Raises StepError."""
        if not rates.has_rates(offer.pricing_terms):
            return offer
        try:
            size = self._uploader.input_bytes(wanted)
            return replace(
                offer, pricing_terms=rates.terms_for_input(offer.pricing_terms or "", size)
            )
        except Refused as error:
            raise _upload_error(error) from None
        except Malformed as error:
            raise permanent_error("bad_offer", f"a price cannot be read: {error}") from None

    async def _fit(self, provider: int, wanted: Brief, offer: Offer | None) -> Brief:
        """Return the brief as it is sent to this provider. A long prompt becomes an artifact."""
        brief = fit_brief(wanted, offer.bounds if offer else None)
        if brief.context_refs and inputs_of(brief):
            try:
                accepts_uploads = offer and await self._uploader.is_accepted_by(provider)
            except Refused as error:
                raise _upload_error(error) from None
            if not accepts_uploads:
                why = (
                    reasons.invalid_brief(replace(wanted, revision=None))
                    or reasons.invalid_brief(wanted)
                    or (reasons.out_of_bounds(wanted, offer.bounds) if offer else None)
                )
                cause = "the provider is not a tallynode, and takes no attachment or long prompt"
                raise permanent_error("brief_unfit", f"{why}; {cause}" if why else cause)
        checks.require_valid_brief(brief, offer)
        return brief

    async def _upload(
        self, provider: int, brief: Brief, wanted: Brief, drive: events.Drive | None
    ) -> None:
        """Upload the inputs of `brief`, which is `wanted` as it is sent to the provider."""
        if not inputs_of(brief):
            return
        key = provider, brief.task_id
        upload = self._uploads[key] = trio.CancelScope()
        try:
            if drive is not None and has_large_inputs(wanted) and self._orders.find(key) is None:
                await self.store_waiting(provider, wanted, drive)
            with upload:
                await self._uploader.upload(provider, brief, wanted.prompt)
        except Refused as error:
            raise _upload_error(error) from None
        finally:
            self._uploads.pop(key, None)
        if upload.cancel_called:
            raise permanent_error("cancelled", "the order was cancelled during its upload")

    def _require_turn(self, provider: int, brief: Brief) -> None:
        """Refuse to overtake waiting purchases, unless the order may hold a slot already."""
        key = provider, brief.task_id
        if not self._waiting.would_overtake(key, brief.service):
            return
        if (known := self._orders.find(key)) is None or known.offer is None:
            raise StepError(refusals.BEHIND_OTHERS)

    # Purchase: pay the stored quote with the stored payload, which is on disk before it is sent.

    async def purchase(self, key: Key) -> Order:
        """Pay for the order, and do nothing more."""

        async def send(
            client: ProviderClient, order: Order, quoted: Quoted
        ) -> tuple[Served, SubmitOutcome]:
            return await client.pay(quoted), SubmitOutcome()

        order = self._orders.require(key)
        if order.approval is not None and order.phase in lifecycle.UNPAID:
            # The quote may have expired while the order waited, but the approval still holds.
            await self.prepare(order.provider, order.brief)
        return await self._purchase(key, send)

    async def purchase_and_start(self, key: Key, *, await_end: bool) -> Order:
        """Pay for the order, and start its task in the same round trip if the provider can."""

        async def send(
            client: ProviderClient, order: Order, quoted: Quoted
        ) -> tuple[Served, SubmitOutcome]:
            sign_proof = partial(self._sign_proof, order)
            return await client.pay_and_start(quoted, order.brief, sign_proof, await_end=await_end)

        return await self._purchase(key, send, await_end=await_end)

    async def _purchase(self, key: Key, send: _SendPayment, *, await_end: bool = False) -> Order:
        async with self._orders.lock(key):
            order = await self._store_payload(key)
            if order.phase is OrderPhase.PAYING and order.web is not None:
                order = await self._web.send_payment(order)
            elif order.phase is OrderPhase.PAYING and order.is_prepaid:
                order = await self._send_voucher(order, await_end=await_end)
            elif order.phase is OrderPhase.PAYING and (quoted := order.quoted) is not None:
                try:
                    served, outcome = await send(self._providers.get(order.provider), order, quoted)
                except StepError as error:
                    order = await self._orders.apply(key, events.failure(error.refusal))
                else:
                    receipt = checks.check_receipt(served, quoted, self._identity)
                    order = await self._orders.apply(key, receipt, *_submit_events(outcome))
        if order.phase in IN_DOUBT and lifecycle.is_on_chain(order):
            return await self._reconciler.check_payment(key)
        return order

    async def _send_voucher(
        self, order: Order, *, await_end: bool = False, revoke: bool = False
    ) -> Order:
        """Send an order's voucher, which pays for the task and starts it, or else revoke it."""
        key, client, quoted = order.key, self._providers.get(order.provider), order.quoted
        assert quoted is not None
        # If no other copy of the voucher exists, this one call shows what has become of it.
        is_only_copy = self._balances.take_unsent(key)
        call = prepaid.VoucherCall(order.brief, quoted.payload, revoke)
        event: events.Event
        try:
            answer = await client.send_voucher(call, await_end=await_end, retry=not is_only_copy)
        except StepError as error:
            refusal = error.refusal
            is_unpaid = is_only_copy and (not error.sent or refusal.reason == refusals.NOT_ADMITTED)
            event = events.failure(refusal)
        else:
            if not isinstance(answer, prepaid.VoucherRefusal):
                receipt = checks.check_receipt(answer[0], quoted, self._identity)
                return await self._orders.apply(key, receipt, *_submit_events(answer[1]))
            client.forget_offer(order.brief.service)
            refusal = refusals.from_voucher_refusal(answer).refusal
            is_unpaid = is_only_copy or answer.reason != "restored"
            event = events.AttemptRefused(refusal)
        if order.is_withdrawal:  # A withdrawal is not prepared again. A new one takes its place.
            refusal = replace(refusal, retryable=False)
        return await self._orders.apply(key, events.Unpaid(refusal) if is_unpaid else event)

    async def _store_payload(self, key: Key) -> Order:
        """Reserve the price against the limits and sign the payment, unless that is done."""
        order = self._orders.require(key)
        if order.restored:
            raise lifecycle.restored_error()
        if order.phase is OrderPhase.PREPARED:
            try:  # The provider may have been revoked since the order was prepared.
                if order.web is None:
                    await self._providers.get(order.provider).require_acceptable()
            except StepError as error:
                return await self._orders.apply(key, events.AttemptRefused(error.refusal))
            order = await self._orders.update(key, self._reserve_spend)
        if order.quoted is not None and lifecycle.is_unsigned(order):
            order = await self._orders.apply(key, await self._payer.sign(order, order.quoted))
        return order

    def _reserve_spend(self, db: Db, order: Order, now: int) -> Order:
        return spend_policy.reserve_spend(self._config(), db, order, now)

    # Submit: ask the provider to run a task that is free or paid for.

    async def submit(self, key: Key) -> Order:
        """Submit the order's task, and do nothing more."""
        return await self._submit(key, _submit_only)

    async def start(self, key: Key, *, await_end: bool) -> Order:
        """Submit the order's task. With `await_end`, also wait a moment for the task to end."""
        return await self._submit(
            key, lambda client, brief, proof: client.start(brief, proof, await_end=await_end)
        )

    async def _submit(self, key: Key, send: _SendSubmit) -> Order:
        async with self._orders.lock(key):
            order, unreachable = self._orders.require(key), None
            if order.restored:
                raise lifecycle.restored_error()
            if order.web is not None:
                return await self._web.send_payment(order) if lifecycle.may_submit(order) else order
            if order.lacks_receipt and lifecycle.may_submit(order):
                unreachable = await self._fetch_receipt(order)
                order = self._orders.require(key)
            if order.phase is OrderPhase.SUBMITTING and lifecycle.may_submit(order):
                # An earlier submit may have reached a provider that would run a second one too.
                order = await self.status(key, submit_ended=True)
            elif lifecycle.may_submit(order):
                # The order must not finish before a missing receipt is asked for again, below.
                send = _submit_only if order.lacks_receipt else send
                order = await self._send_submit(order, send, unreachable)
            if order.lacks_receipt and order.phase is OrderPhase.SUBMITTED:
                await self._fetch_receipt(order)
                return self._orders.require(key)
            return order

    async def _send_submit(
        self, order: Order, send: _SendSubmit, unreachable: Refusal | None
    ) -> Order:
        """Send the submit, and record the answer.

        `unreachable` is set if the provider could not be reached for a receipt. The provider may
        not have recorded the payment yet, so any refusal of the submit is treated as retryable.
        """
        key, client = order.key, self._providers.get(order.provider)
        durable = order.offer is not None  # A provider without a catalog has no journal.
        if not durable:
            await self._orders.apply(key, events.Sending())
            send = partial(_submit_only, durable=False)
        try:
            outcome = await send(client, order.brief, self._sign_proof(order))
        except StepError as error:
            if not durable and not error.sent:
                return await self._orders.apply(key, events.NotSent(error.refusal))
            order = await self._orders.apply(key, events.failure(unreachable or error.refusal))
            return replace(order, refusal=error.refusal)
        return await self._orders.apply(key, *_submit_events(outcome))

    async def _fetch_receipt(self, order: Order) -> Refusal | None:
        """Send the same payment again, which moves no money, to get the provider's receipt.

        A provider that missed the payment records it then. The refusal is returned only if the
        provider could not be reached.
        """
        if order.quoted is None:
            return None
        try:
            served = await self._providers.get(order.provider).pay(order.quoted)
        except StepError as error:
            return error.refusal if error.refusal.reason == UNREACHABLE else None
        receipt = checks.check_receipt(served, order.quoted, self._identity)
        await self._orders.apply(order.key, receipt)
        return None

    def _sign_proof(self, order: Order) -> Proof:
        if order.quoted is None or order.offer is None:
            return Proof(None, None)
        return Proof.sign(self._identity, order.quoted.quote_id, tool_id(order.offer.service_id))

    # Status, cancel, and the operator's decisions.

    async def status(
        self, key: Key, *, submit_ended: bool = False, record_running: bool = True
    ) -> Order:
        """Ask the provider for the state of the task, and record the answer.

        `submit_ended` says that no submit of ours can still be on its way to the provider. Without
        `record_running`, a report that an accepted task is still running is not written to disk.
        """
        order = self._orders.require(key)
        if order.web is not None:
            return await self._web.status(order)
        if order.phase in (OrderPhase.FINISHED, OrderPhase.DENIED):
            return order
        if lifecycle.lacks_final_state(order):
            return await self._orders.apply(key, await self._final_state(order))
        # A provider that does not know the task has lost it only if it had the task earlier.
        must_know = (order.phase is OrderPhase.SUBMITTED or submit_ended) and not order.restored
        try:
            report = await self._providers.get(order.provider).report(order.brief.task_id)
        except StepError as error:
            refusal = error.refusal
            if not must_know:
                return replace(order, refusal=refusal)
            event = events.Stalled(refusal) if refusal.retryable else events.Lost(refusal)
            return await self._orders.apply(key, event)
        if report is None or (record := report.record).brief != order.brief:
            return await self._orders.apply(key, events.Lost(_FORGOTTEN)) if must_know else order
        if order.restored or (order.driven and order.phase is OrderPhase.PAYING):
            # The state is shown but not stored. A task can start in the batch that pays for it, and
            # storing its state first would end the purchase step before the receipt is stored.
            return replace(order, state=record.state)
        has_news = record.state.ended or report.question != lifecycle.open_question(order)
        if has_news or record_running or order.refusal or not order.accepted:
            return await self._orders.apply(key, *_report_events(report))
        return order

    async def _final_state(self, order: Order) -> events.Event:
        """Ask once how a refunded task ended. The money is back, so a retry is not worthwhile."""
        with suppress(StepError):
            record = await self._providers.get(order.provider).status(order.brief.task_id)
            if record is not None and record.brief == order.brief and record.state.ended:
                return events.Observed(record.state)
        return events.Lost(_FORGOTTEN)

    async def reply(self, key: Key, text: str, number: int | None) -> Order:
        """Send the reply to the task's open question. Raises Refused."""
        if (size := len(text.encode())) > MAX_REPLY_BYTES:
            raise Refused(
                "too_large", f"the reply has {size} bytes, and the limit is {MAX_REPLY_BYTES}"
            )
        question = lifecycle.open_question(order := self._orders.require(key))
        if order.phase is OrderPhase.SUBMITTED and (
            question is None or number not in (None, question.number)
        ):
            question = lifecycle.open_question(await self.status(key))
        if question is None:
            raise Refused("no_question", "this order's task is not waiting for a reply")
        if number not in (None, question.number):
            why = f"the task waits for the reply to question {question.number}, not {number}"
            raise Refused("no_question", why)
        try:
            await self._providers.get(key[0]).reply(key[1], question.number, text)
        except StepError as error:
            raise Refused(error.refusal.reason, error.refusal.message) from None
        return await self._orders.apply(key, events.Replied(question))

    async def cancel(self, key: Key) -> tuple[Order, bool]:
        """Cancel the order. Return the order, and whether this call is what stopped it."""
        provider, task_id = key
        if key in self._uploads and self._orders.find(key) is not None:
            self._uploads[key].cancel()  # An upload could hold the lock for minutes.
        async with self._orders.lock(key):
            order = self._orders.require(key)
            if order.phase in SETTLED:
                return order, False
            if order.restored:
                raise lifecycle.restored_error()
            if order.phase is OrderPhase.PAYING and order.is_prepaid:
                # Otherwise the next copy of the voucher would start the task after the cancel.
                order = await self._send_voucher(order, revoke=True)
                if order.phase in IN_DOUBT:
                    return order, False
            if unpaid := lifecycle.cannot_start(order):  # The provider's answer does not matter.
                order = await self._orders.apply(key, events.Withdraw())
            if order.web is not None:  # x402 has no way to cancel a request.
                return order, unpaid
            client = self._providers.get(provider)
            try:
                stopped = await client.cancel(task_id)
                if order.phase in lifecycle.UNPAID and not await client.status(task_id):
                    return await self._orders.apply(key, events.Withdraw()), True
            except StepError as error:
                return (order, True) if unpaid else (replace(order, refusal=error.refusal), False)
            return await self.status(key), unpaid or stopped

    async def release(self, key: Key) -> None:
        """Free the slot of an order that is given up, unless the order has been taken up again."""
        async with self._orders.lock(key):
            with suppress(JournalUnavailable):
                if (order := self._orders.find(key)) is not None and lifecycle.is_given_up(order):
                    await self._providers.get(key[0]).release(key[1])

    async def resolve(
        self, key: Key, decision: events.Resolve | events.Approve | events.Deny
    ) -> Order:
        """Record the operator's decision, once no other step of the order is running."""
        async with self._orders.lock(key):
            return await self._orders.apply(key, decision)


def has_large_inputs(wanted: Brief) -> bool:
    """Say whether the work has inputs whose upload should resume if the daemon restarts."""
    return bool(inputs_of(fit_brief(wanted, None)))


def _is_same_work(order: Order, wanted: Brief) -> bool:
    same = order.brief.service == wanted.service and same_inputs(order.brief, wanted)
    return same and wanted.revision in (None, order.brief.revision)


def require_same_work(order: Order, wanted: Brief) -> None:
    """Refuse to use an existing order's task id for different work."""
    if not _is_same_work(order, wanted):
        message = f"task id {wanted.task_id!r} already names other work with this provider"
        raise Refused("task_id_conflict", message)


async def _submit_only(
    client: ProviderClient, brief: Brief, proof: Proof, *, durable: bool = True
) -> SubmitOutcome:
    return await client.submit(brief, proof, durable=durable)


def _upload_error(error: Refused) -> StepError:
    if error.code == CROWDED:
        return retryable_error(BUSY, str(error))
    if error.code == UNREACHABLE:
        return retryable_error(UNREACHABLE, str(error))
    return permanent_error(error.code, str(error))


def _submit_events(outcome: SubmitOutcome) -> list[events.Event]:
    if not outcome.accepted:
        return [events.failure(outcome.error.refusal)] if outcome.error else []
    return [
        events.Observed(State("accepted")),
        *(_report_events(outcome.report) if outcome.report else ()),
    ]


def _report_events(report: StatusReport) -> list[events.Event]:
    observed = events.Observed(report.record.state)
    is_refunded = report.refund_due and report.record.state.ended
    return [
        observed,
        events.RefundDue(report.refund_due) if is_refunded else events.Asked(report.question),
    ]
