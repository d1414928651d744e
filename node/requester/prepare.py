"""The first step of a purchase: find the offer, reserve a slot, get a quote. No money moves."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from tallynode.config.model import Config
from tallynode.journal.database import Db
from tallynode.journal.orders import Approval, Order, OrderPhase, Quoted, Refusal
from tallynode.node.artifacts.upload import Uploader
from tallynode.node.requester import budget, checks, lifecycle, refusals
from tallynode.node.requester import events as on
from tallynode.node.requester.catalogs import Catalogs
from tallynode.node.requester.provider_client import Remote
from tallynode.node.requester.refusals import StepError, permanent_error
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import hashes, reasons
from tallynode.wire.a2a.documents import Brief, Offer, Reservation, capability
from tallynode.wire.artifacts import fit_brief, same_inputs
from tallynode.wire.identity import Identity
from tallynode.wire.payments import funding
from tallynode.wire.payments.quote import QuoteCall, write_request


def is_fresh(quoted: Quoted, now: int) -> bool:
    return now < quoted.expires_at


def require_same_work(order: Order, wanted: Brief) -> None:
    same = order.brief.service == wanted.service and same_inputs(order.brief, wanted)
    if not same or wanted.revision not in (None, order.brief.revision):
        message = f"task id {wanted.task_id!r} already names other work with this provider"
        raise Refused("task_id_conflict", message)


def _require_terms(reservation: Reservation, provider: int, brief: Brief, offer: Offer) -> None:
    if not checks.is_for(reservation, provider, brief, offer):
        why = "the provider holds this task id on other terms than it offers; use a new id"
        raise permanent_error("offer_changed", why)


class Preparer:
    def __init__(
        self,
        identity: Identity,
        book: OrderStore,
        remote: Remote,
        config: Callable[[], Config],
        random: Callable[[int], bytes],
        sender: Uploader,
    ) -> None:
        self._identity = identity
        self._book = book
        self._remote = remote
        self._config = config
        self._random = random
        self._sender = sender
        self._catalogs = Catalogs(remote)

    async def prepare(
        self, provider: int, wanted: Brief, drive: on.Drive | None = None, *, starts: bool = True
    ) -> Order:
        """A first attempt that is refused stores nothing: the order returned only reports it.

        Unless it `starts`, the order is held to the terms of `drive`, and not yet carried forward.
        """
        key = provider, wanted.task_id
        async with self._book.turn(key):
            if (known := self._book.find(key)) is not None:
                require_same_work(known, wanted)
                if not self._needs_preparing(known):
                    return known
            try:
                event = await self._ask(provider, wanted, known, drive)
            except StepError as setback:
                if known is not None:
                    return await self._book.apply(key, on.TurnedDown(setback.refusal))
                return Order(
                    provider=provider,
                    brief=wanted,
                    phase=OrderPhase.REFUSED,
                    refusal=setback.refusal,
                    updated_at=self._book.now(),
                )

            def store(db: Db, old: Order | None, now: int) -> Order:
                if old is None:
                    return lifecycle.begin(provider, event, drive if starts else None, now)
                return lifecycle.step(old, event, now)

            def expose(db: Db, it: Order, now: int) -> Order:
                return budget.expose(self._config(), db, it, now) if it.driven and drive else it

            return await self._book.change(key, store, expose)

    def _needs_preparing(self, it: Order) -> bool:
        if it.restored:
            raise lifecycle.from_backup()
        if it.live_until is not None:
            raise lifecycle.still_live(it.live_until, self._book.now())
        stale = it.quoted is not None and not is_fresh(it.quoted, self._book.now())
        return it.phase is OrderPhase.REFUSED or (it.phase is OrderPhase.PREPARED and stale)

    async def _ask(
        self, provider: int, wanted: Brief, known: Order | None, drive: on.Drive | None
    ) -> on.Prepared:
        checks.require_fit(fit_brief(wanted, None), None)
        if known is not None and known.offer is not None:
            # The provider honours a reservation on its old terms, if it still has one.
            try:
                return await self._reserve(
                    provider, known.brief, known.offer, drive, known.approval
                )
            except StepError as setback:
                if setback.refusal.retryable:
                    raise
        if wanted.service == funding.SERVICE_ID and wanted.revision is not None:
            asked = funding.FundingRequest(wanted.prompt, wanted.revision)
            made = await self._remote.funding_offer(provider, asked)
            checks.require_funds(made, asked)
            return await self._reserve(provider, wanted, made, drive)
        if known is None and (prepared := await self._as_last_time(provider, wanted, drive)):
            return prepared
        offers = await self._catalogs.describe(provider)
        if offers is None:
            await self._sender.fit(provider, wanted, None)
            # Only if it answers is it a plain provider, and not one that serves nothing yet.
            record = await self._remote.status(provider, wanted.task_id)
            if record is not None and record.brief != wanted:
                raise refusals.of_reason(reasons.id_reused(wanted.task_id))
            return on.Prepared(wanted, None, None)
        offer = next((offer for offer in offers if offer.service_id == wanted.service), None)
        if offer is None:
            raise permanent_error("no_such_service", reasons.no_service(wanted.service))
        if offer.pricing_terms is not None and self._remote.pushes(provider):
            self._catalogs.remember(provider, offer)
        work = known.brief if known else wanted  # An imported order may have references and tags.
        brief = replace(work, service=offer.service_id, revision=offer.revision)
        return await self._reserve(provider, brief, offer, drive, known.approval if known else None)

    async def _as_last_time(
        self, provider: int, wanted: Brief, drive: on.Drive | None
    ) -> on.Prepared | None:
        """In one call, on the offer that was last described. None if that may be what failed."""
        offer = self._catalogs.recent(provider, wanted.service)
        if offer is None or wanted.context_refs or not self._remote.pushes(provider):
            return None
        try:
            brief = replace(wanted, revision=offer.revision)
            return await self._reserve(provider, brief, offer, drive, in_one=True)
        except StepError as setback:
            if setback.refusal.retryable:
                raise
        self._catalogs.forget(provider, wanted.service)
        return None

    async def _reserve(
        self,
        provider: int,
        brief: Brief,
        offer: Offer,
        drive: on.Drive | None,
        approval: Approval | None = None,
        *,
        in_one: bool = False,
    ) -> on.Prepared:
        prompt, brief = brief.prompt, await self._sender.fit(provider, brief, offer)
        if offer.pricing_terms is None:
            await self._sender.deliver(provider, brief, prompt)
            if drive is None:  # `buy` submits free work at once, which makes the same checks.
                _require_terms(await self._remote.prepare(provider, brief), provider, brief, offer)
            return on.Prepared(brief, offer, None)
        cap = drive.max_price if drive else None
        template, objection = self._choose(provider, offer.pricing_terms, cap, approval)
        if drive and objection:  # Do not hold the provider's slot for what we will not pay.
            raise StepError(objection)
        await self._sender.deliver(provider, brief, prompt)

        def request(input_hash: str) -> QuoteCall:
            return write_request(
                self._identity,
                provider=template.payee,
                capability=capability(provider, offer.service_id),
                template=template.data,
                input_hash=input_hash,
                nonce=self._random(16).hex(),
                now_ns=self._book.now(),
            )

        if in_one:
            call = request(hashes.commitment(offer, brief))
            reservation, data = await self._remote.prepare_and_quote(provider, brief, offer, call)
            _require_terms(reservation, provider, brief, offer)
        else:
            reservation = await self._remote.prepare(provider, brief)
            _require_terms(reservation, provider, brief, offer)
            data = await self._remote.quote(provider, partial(request, reservation.purchase_hash))
        quoted = checks.quoted(data, self._config(), template, reservation)
        if not is_fresh(quoted, self._book.now()):
            raise permanent_error(
                "bad_quote", "the quote expires too soon; one of the two clocks is wrong"
            )
        return on.Prepared(brief, offer, quoted)

    def _choose(
        self, provider: int, terms: str, cap: str | None, approval: Approval | None
    ) -> tuple[checks.Template, Refusal | None]:
        config, now = self._config(), self._book.now()
        return self._book.read(
            lambda db: budget.choose(db, config, provider, terms, cap, approval, now)
        )
