"""Prepare and submit: check, ask the preflight, then decide again inside one transaction.

The preflight may take seconds, so nothing read before it is trusted after it.
"""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Key, Origin, Phase, SlotUsage, Terms
from tallynode.journal.database import Db
from tallynode.journal.values import Owner
from tallynode.node.access.guard import owned
from tallynode.node.access.rules import Caller, service_refusal
from tallynode.node.artifacts.quota import CROWDED
from tallynode.node.artifacts.tasks import TaskFiles, Unfit, sends_files
from tallynode.node.executors.launcher import Launcher, NoAnswer
from tallynode.node.provider import events as on
from tallynode.node.provider import lifecycle, rules
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.health import Unhealthy
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.reattach import outside_of
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons, schematic
from tallynode.wire.a2a.documents import Ack, Brief, Busy, Offer, PrepareReply, Rejected, tool_id
from tallynode.wire.a2a.schematic import Schematic
from tallynode.wire.json_codec import encode
from tallynode.wire.payments.proof import Proof

log = logging.getLogger(__name__)

MAX_LAPSED = 64  # Unpaid reservations of one peer and service that are kept once they have lapsed.

_AT_CAPACITY = Ack.refused(reasons.AT_CAPACITY)


def _is_as_checked(it: Admission | None, checked: Admission | None) -> bool:
    """False if the reservation was cancelled meanwhile, or a priced one has taken its place."""
    if checked is None:
        return it is None or it.price is None
    return it is not None and it.admission_id == checked.admission_id


def _origin(caller: Caller | None, it: Admission | None) -> Origin | None:
    return it.origin if it else caller.origin if caller else None


class AdmissionControl:
    """A `caller` is None for an owner from outside the mesh, whom its door has authenticated."""

    def __init__(
        self,
        *,
        node_id: int,
        book: AdmissionStore,
        catalog: Catalog,
        runner: TaskLauncher,
        launcher: Launcher,
        files: TaskFiles,
        random: Callable[[int], bytes],
    ) -> None:
        self._node_id = node_id
        self._book = book
        self._catalog = catalog
        self._runner = runner
        self._launcher = launcher
        self._files = files
        self._random = random

    async def prepare(self, owner: Owner, caller: Caller | None, brief: Brief) -> PrepareReply:
        key = owner, brief.task_id
        known = owned(caller, self._book.get(key))
        if known and (reply := rules.prepared_already(known, brief, self._node_id)):
            return reply
        if known and rules.holds_slot(known, self._book.now()):
            terms: Terms | str = self._catalog.current(known)
        else:  # A lapsed reservation is not renewed once its revision is gone: that drains it.
            terms = reasons.invalid_brief(brief) or self.resolve(caller, brief)
        if isinstance(terms, str):
            return Rejected(terms)
        origin = _origin(caller, known)
        try:
            if (objection := await self.preflight(owner, brief, terms, known, origin)) is not None:
                return Rejected(objection)
        except Unhealthy as down:
            return Rejected(str(down))
        except NoAnswer:
            return Busy()
        try:
            return await self._book.change(lambda draft: self._reserve(draft, key, caller, brief))
        except Unfit as error:
            return Busy() if error.code == CROWDED else Rejected(str(error))

    def _reserve(
        self, draft: Transaction, key: Key, caller: Caller | None, brief: Brief
    ) -> PrepareReply:
        known = owned(caller, draft.find(key))
        if known and (reply := rules.prepared_already(known, brief, self._node_id)):
            return reply
        if known is None or not rules.holds_slot(known, draft.now):
            if isinstance(terms := self.resolve(caller, brief), str):
                return Rejected(terms)
            if self._book.stopping or not rules.may_reserve(terms, self._load(draft, terms, key)):
                return Busy()
            if known is None:
                service = terms.offer.service_id
                for old in admissions.lapsed(draft.db, service, key[0], draft.now, MAX_LAPSED):
                    draft.apply(draft.require(old), on.Release())
                known = self._add(draft, key, caller, brief, terms)
            else:
                self._readmit(draft, known, brief)
                agreed = known.terms and known.terms.offer.pricing_terms
                known = draft.apply(known, on.Renew(agreed == terms.offer.pricing_terms))
        return rules.reservation(known, self._node_id)

    async def submit(
        self, owner: Owner, caller: Caller | None, brief: Brief, proof: Proof
    ) -> Ack | Schematic:
        key = owner, brief.task_id
        denial = None
        if (known := owned(caller, self._book.get(key))) is None:
            terms = reasons.invalid_brief(brief) or self.resolve(caller, brief)
            if isinstance(terms, str):
                return Ack.refused(terms)
            if terms.price is not None:
                return schematic.refusal("no_reservation", tool_id(terms.offer.service_id))
        elif reply := rules.submitted_already(known, brief):
            return reply
        else:
            terms = self._catalog.current(known)
            denial = self._redeem(known, proof)
            # Only with no proof at all does Net let the preflight speak first.
            if denial is not None and proof != Proof(None, None):
                return denial
        try:
            objection = await self.preflight(owner, brief, terms, known, _origin(caller, known))
        except NoAnswer as silence:  # Not a no: it must not cost a paid task its admission.
            if isinstance(silence, Unhealthy) and (known or terms).price is None:
                return Ack.refused(str(silence))
            return denial or _AT_CAPACITY
        if denial is not None:
            return denial if objection is None else Ack.refused(objection)

        def decide(draft: Transaction) -> Ack | Schematic:
            it = owned(caller, draft.find(key))
            if it and (reply := rules.submitted_already(it, brief)):
                return reply
            if not _is_as_checked(it, known):
                return Ack.refused(reasons.RELEASED)
            # What was paid for runs, whatever has become of the allow list since.
            if (it is None or it.price is None) and (why := self._barred(caller, terms)):
                return self._turn_away(draft, it, brief, why)
            if objection is not None:
                return self._turn_away(draft, it, brief, objection)
            if self._book.stopping or not self._has_slot(draft, key, terms, it):
                return _AT_CAPACITY
            if it is not None and it.price is None and not rules.holds_slot(it, draft.now):
                self._readmit(draft, it, brief)
            self._claim(draft, it or self._add(draft, key, caller, brief, terms), proof.quote_id)
            return Ack(brief.task_id, True)

        try:
            return await self._book.change(decide)
        except Unfit as error:
            return _AT_CAPACITY if error.code == CROWDED else Ack.refused(str(error))

    async def release(self, key: Key) -> bool:
        """Give up a reservation, unless a payment has pinned it."""
        if (known := self._book.get(key)) is None or known.phase is not Phase.RESERVED:
            return False
        try:
            await self._book.apply(key, on.Release())
        except Refused:
            return False
        return True

    def free_slots(self, db: Db, terms: Terms) -> int:
        service = terms.offer.service_id
        held = admissions.slot_usage(db, service, Owner("local", b""), self._book.now()).held
        return terms.offer.bounds.max_in_flight - held + self._runner.unrecorded(db, service)

    def start_own(self, draft: Transaction, owner: Owner, brief: Brief, terms: Terms) -> None:
        """Claim work whose price the market holds. The caller has checked for a slot."""
        it = self._add(draft, (owner, brief.task_id), None, brief, replace(terms, price=None))
        self._claim(draft, it, None)

    def _claim(self, draft: Transaction, it: Admission, quote_id: str | None) -> None:
        draft.apply(
            it, on.Claim(quote_id, outside_of(self._catalog.current(it).executor_spec, draft.now))
        )

    def resolve(self, caller: Caller | None, brief: Brief) -> Terms | str:
        terms = self._catalog.resolve(brief)
        return terms if isinstance(terms, str) else self._barred(caller, terms) or terms

    def _barred(self, caller: Caller | None, terms: Terms) -> str | None:
        objections = (service_refusal(caller, it) for it in self._catalog.audiences(terms.offer))
        return next(filter(None, objections), None)

    def _redeem(self, it: Admission, proof: Proof) -> Schematic | None:
        if it.price is None:
            return None
        shown, quote_id = it.payment, proof.quote_id
        if quote_id is not None and (shown is None or shown.quote_id != quote_id):
            other = self._book.read(lambda db: admissions.by_quote(db, quote_id))
            shown = other.payment if other else None
        return rules.redeem(it, proof, shown)

    async def preflight(
        self,
        owner: Owner,
        brief: Brief,
        terms: Terms,
        known: Admission | None,
        origin: Origin | None = None,
    ) -> str | None:
        """The operator's objection to this brief, if there is one."""
        if terms.executor_spec.worker is not None and terms.executor_spec.worker.health:
            name, revision = terms.offer.service_id, terms.offer.revision
            await self._runner.health.require(
                name, revision, self._catalog.program(terms.executor_spec)
            )
        if terms.executor_spec.preflight is None:
            return None
        offer: Offer = known.terms.offer if known and known.terms else terms.offer
        try:
            brief = await self._files.unfold(owner, brief) if sends_files(origin) else brief
        except Refused as error:
            return str(error)
        question = encode({"owner": str(owner), "offer": offer, "brief": brief})
        try:
            answer = await self._launcher.ask(
                terms.executor_spec.preflight, terms.executor_spec.directory, question
            )
        except NoAnswer as error:
            log.warning("the preflight of %r gave no answer: %s", offer.service_id, error)
            raise
        return None if answer.ok else answer.text

    def _turn_away(
        self, draft: Transaction, it: Admission | None, brief: Brief, objection: str
    ) -> Ack | Schematic:
        if it is not None:
            event = on.Release() if it.price is None else on.Revoke(reasons.shorten(objection))
            if reply := rules.submitted_already(draft.apply(it, event), brief):
                return reply
        return Ack.refused(objection)

    def _has_slot(self, draft: Transaction, key: Key, terms: Terms, it: Admission | None) -> bool:
        load = self._load(draft, terms, key)
        if it is not None and rules.holds_slot(it, draft.now):
            # A clock set back revives reservations whose slots were given away.
            return load.running < self._catalog.most_in_flight(it)
        return rules.has_free_slot(terms, load)

    def _load(self, draft: Transaction, terms: Terms, key: Key) -> SlotUsage:
        service = terms.offer.service_id
        load = admissions.slot_usage(draft.db, service, key[0], draft.now)
        if over := self._runner.unrecorded(draft.db, service):
            return SlotUsage(load.held - over, load.running - over, load.unpaid_by_owner)
        return load

    def _readmit(self, draft: Transaction, it: Admission, brief: Brief) -> None:
        """A reservation that has lapsed may have lost its inputs, and the room for its result."""
        self._files.admit(draft.db, it.owner, it.origin, brief, self._catalog.current(it))

    def _add(
        self, draft: Transaction, key: Key, caller: Caller | None, brief: Brief, terms: Terms
    ) -> Admission:
        entity, origin = (caller.entity, caller.origin) if caller else (None, None)
        if not brief.task_id.startswith(reasons.MARKET_PREFIX):  # An agent's result is held whole.
            self._files.admit(draft.db, key[0], origin, brief, terms)
        admission_id = self._random(16).hex()
        return draft.add(
            lifecycle.reserve(key[0], entity, brief, terms, admission_id, draft.now, origin)
        )
