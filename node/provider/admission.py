"""Admission control: the decisions of prepare and submit.

Both calls check the request, ask the service's preflight program, and then decide again inside one
transaction. The preflight may take seconds, so nothing that was read before the preflight is
trusted after it.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from attrs import evolve
from msgspec.structs import replace

from tallynode.journal import admissions
from tallynode.journal.admissions import Admission, Key, Origin, Payment, Phase, SlotUsage, Terms
from tallynode.journal.database import Db
from tallynode.journal.values import LOCAL, Money, Owner
from tallynode.node.access.guard import owned
from tallynode.node.access.rules import Caller, service_refusal
from tallynode.node.artifacts.quota import CROWDED
from tallynode.node.artifacts.tasks import FilesRefused, TaskFiles, sends_files
from tallynode.node.executors.launcher import Launcher, NoAnswer
from tallynode.node.provider import events as on
from tallynode.node.provider import lifecycle, pricing, rules
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.health import ServiceHealth, Unhealthy
from tallynode.node.provider.inputs import InputChecker
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.programs import hook_of
from tallynode.node.provider.queue import SlotQueue
from tallynode.node.provider.refund_limit import reason_to_wait
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons, schematic
from tallynode.wire.a2a.documents import (
    Ack,
    Brief,
    Busy,
    PrepareReply,
    Rejected,
    Reservation,
    tool_id,
)
from tallynode.wire.a2a.schematic import Schematic
from tallynode.wire.json_codec import encode
from tallynode.wire.payments.prepaid import TOP_UP
from tallynode.wire.payments.proof import Proof
from tallynode.wire.payments.rates import has_rates
from tallynode.wire.trust import Trust

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_LAPSED = 64  # How many lapsed, unpaid reservations are kept for one peer and service.

_AT_CAPACITY = Ack.refused(reasons.AT_CAPACITY)
_NO_PROOF = Proof(None, None)


def _origin(owner: Owner, known: Admission | None, caller: Caller | None) -> Origin | None:
    if known is not None:
        return known.origin
    if caller is not None:
        return caller.origin
    # The paywall and market agents store inputs as artifacts, as a tallynode on a sealed link does.
    if owner.kind == "local":
        return Origin(Trust.SEALED, "market")
    return Origin(Trust.SEALED, "paywall") if owner.kind == "wallet" else None


def _is_same_reservation(current: Admission | None, checked: Admission | None) -> bool:
    """Return False if the checked reservation is gone, or a priced one has appeared since."""
    if checked is None:
        return current is None or current.price is None
    return current is not None and current.admission_id == checked.admission_id


def _free_terms_or_reply(terms: Terms | str) -> Terms | Ack | Schematic:
    """Return the terms if they are free, or else the refusal of a submit with no reservation."""
    if isinstance(terms, str):
        return Ack.refused(terms)
    if terms.price is not None:
        return schematic.refusal("no_reservation", tool_id(terms.offer.service_id))
    return terms


class AdmissionControl:
    """Decides which tasks get a slot, and commits the claim of a task that may run.

    A `caller` of None stands for an owner from outside the mesh, whom a front end has
    authenticated.
    """

    def __init__(
        self,
        *,
        node_id: int,
        store: AdmissionStore,
        catalog: Catalog,
        tasks: TaskLauncher,
        health: ServiceHealth,
        inputs: InputChecker,
        launcher: Launcher,
        files: TaskFiles,
        random: Callable[[int], bytes],
    ) -> None:
        self._node_id = node_id
        self._store = store
        self._catalog = catalog
        self._tasks = tasks
        self._health = health
        self._inputs = inputs
        self._launcher = launcher
        self._files = files
        self._random = random
        self.queue = SlotQueue(store, self.free_slots)

    async def prepare(
        self,
        owner: Owner,
        caller: Caller | None,
        brief: Brief,
        *,
        by_rate: bool = False,
        on_reserved: Callable[[Transaction, Admission], None] | None = None,
    ) -> PrepareReply:
        """Reserve a slot for a task, or say why the task would not be run.

        With `by_rate`, a price that is metered or per KiB applies in place of its fixed amount.
        `on_reserved` runs in the transaction that makes the reservation.
        """
        key = owner, brief.task_id

        def reserve(transaction: Transaction) -> PrepareReply:
            reply = self._reserve(transaction, key, caller, brief, by_rate=by_rate)
            if isinstance(reply, Admission):
                reply = rules.reservation(reply, self._node_id)
            if on_reserved is not None and isinstance(reply, Reservation):
                on_reserved(transaction, transaction.require(key))
            return reply

        return await self._check_and_decide(key, caller, brief, reserve)

    async def start_prepaid(
        self, caller: Caller, brief: Brief, debit: Callable[[Transaction, Admission], Payment]
    ) -> PrepareReply | None:
        """Reserve, pay for and claim a task in one commit. Return None, or why nothing was done.

        `debit` returns the payment from the caller's prepaid balance, or raises.
        """
        key = caller.owner, brief.task_id

        def start(transaction: Transaction) -> PrepareReply | None:
            def pay_and_claim(admission: Admission) -> Sequence[on.Event]:
                payment = debit(transaction, admission)
                return on.Debit(payment), self._claim(transaction, admission, payment.quote_id)

            known = transaction.find(key)
            if known and known.phase is Phase.RESERVED and rules.holds_slot(known, transaction.now):
                terms = self._catalog.current(known)
                if self._store.stopping or not self._has_slot(transaction, key[0], terms, known):
                    return Busy()
            started = self._reserve(transaction, key, caller, brief, pay_and_claim, by_rate=True)
            return None if isinstance(started, Admission) else started

        return await self._check_and_decide(key, caller, brief, start)

    async def _check_and_decide(
        self, key: Key, caller: Caller | None, brief: Brief, decide: Callable[[Transaction], T]
    ) -> PrepareReply | T:
        """Make the checks that come before a reservation, and then run its transaction."""
        known = self._store.get(key)
        if known is not None:
            owned(caller, known)
            if reply := rules.prepared_already(known, brief, self._node_id):
                return reply
        if known and rules.holds_slot(known, self._store.now()):
            terms: Terms | str = self._catalog.current(known)
        else:  # A lapsed reservation is not renewed once its revision has been withdrawn.
            terms = self.terms_for(caller, brief)
        if isinstance(terms, str):
            return Rejected(terms)
        try:
            if (objection := await self.preflight(key[0], brief, terms, known, caller)) is not None:
                return Rejected(objection)
        except Unhealthy as error:
            return Rejected(str(error))
        except NoAnswer:
            return Busy()
        try:
            return await self._store.change(decide)
        except FilesRefused as error:
            return Busy() if error.code == CROWDED else Rejected(str(error))

    def _reserve(
        self,
        transaction: Transaction,
        key: Key,
        caller: Caller | None,
        brief: Brief,
        next_events: Callable[[Admission], Sequence[on.Event]] = lambda _: (),
        *,
        by_rate: bool,
    ) -> Admission | PrepareReply:
        """Return the admission that holds a slot, or else the reply to a prepare.

        `next_events` receives the reserved admission, and its events are part of the same write.
        """
        if (known := transaction.find(key)) is not None:
            owned(caller, known)
            if reply := rules.prepared_already(known, brief, self._node_id):
                return reply
            if rules.holds_slot(known, transaction.now):
                return transaction.apply(known, *next_events(known))
        if isinstance(terms := self._resolve(caller, brief), str):
            return Rejected(terms)
        if has_rates(terms.offer.pricing_terms):
            size = self._files.input_bytes(
                transaction.db, key[0], _origin(key[0], known, caller), brief
            )
            if isinstance(terms := pricing.terms_for_input(terms, size, by_rate=by_rate), str):
                return Rejected(terms)
        if reason_to_wait(transaction.db, key[0], terms, transaction.now):
            return Busy()
        has_room = rules.may_reserve(terms, key[0], self._slot_usage(transaction, terms, key[0]))
        if self._store.stopping or not self.queue.take(
            transaction.db, key[0], terms, has_room=has_room
        ):
            return Busy()
        if known is None:
            db, service = transaction.db, terms.offer.service_id
            for lapsed in admissions.lapsed(db, service, key[0], transaction.now, MAX_LAPSED):
                transaction.apply(transaction.require(lapsed), on.Release())
            new = self._new_admission(transaction, key[0], caller, brief, terms)
            return transaction.add(new, *next_events(new))
        self._readmit_files(transaction, known, brief)
        agreed = known.terms.offer.pricing_terms if known.terms else None
        renewal = on.Renew(agreed == terms.offer.pricing_terms)
        return transaction.apply(known, renewal, *next_events(known))

    async def submit(
        self, owner: Owner, caller: Caller | None, brief: Brief, proof: Proof
    ) -> Ack | Schematic:
        """Claim a task, so that it is launched. A free task needs no earlier prepare."""
        key = owner, brief.task_id
        proof_refusal = None
        if (checked := owned(caller, self._store.get(key))) is None:
            terms = _free_terms_or_reply(self.terms_for(caller, brief))
            if not isinstance(terms, Terms):
                return terms
        elif reply := rules.submitted_already(checked, brief):
            return reply
        else:
            terms = self._catalog.current(checked)
            proof_refusal = self._proof_refusal(checked, proof)
            # As in Net, the preflight's objection comes first only if no proof at all was sent.
            if proof_refusal is not None and proof != _NO_PROOF:
                return proof_refusal
        try:
            objection = await self.preflight(owner, brief, terms, checked, caller, is_submit=True)
        except NoAnswer as error:
            # A missing answer is not a refusal, and must not revoke a task that is paid for.
            if isinstance(error, Unhealthy) and (checked or terms).price is None:
                return Ack.refused(str(error))
            return proof_refusal or _AT_CAPACITY
        if proof_refusal is not None:
            return proof_refusal if objection is None else Ack.refused(objection)

        def decide(transaction: Transaction) -> Ack | Schematic:
            current = owned(caller, transaction.find(key))
            if current and (reply := rules.submitted_already(current, brief)):
                return reply
            if not _is_same_reservation(current, checked):
                return Ack.refused(reasons.RELEASED)
            # A task that was paid for runs even if its owner has since left the allow list.
            is_free = current is None or current.price is None
            if is_free and (why := self.access_refusal(caller, terms)):
                return self._refuse(transaction, current, brief, why)
            if objection is not None:
                return self._refuse(transaction, current, brief, objection)
            # A reload may have set a price or removed the revision during the preflight.
            latest = terms if current else _free_terms_or_reply(self._catalog.resolve(brief))
            if not isinstance(latest, Terms):
                return latest
            if self._store.stopping or not self._has_slot(transaction, owner, latest, current):
                return _AT_CAPACITY
            if current is None:
                new = self._new_admission(transaction, owner, caller, brief, latest)
                transaction.add(new, self._claim(transaction, new, proof.quote_id))
            else:
                if is_free and not rules.holds_slot(current, transaction.now):
                    self._readmit_files(transaction, current, brief)
                transaction.apply(current, self._claim(transaction, current, proof.quote_id))
            return Ack(brief.task_id, True)

        try:
            return await self._store.change(decide)
        except FilesRefused as error:
            return _AT_CAPACITY if error.code == CROWDED else Ack.refused(str(error))

    def early_claim(
        self, transaction: Transaction, admission: Admission, quote_id: str
    ) -> Sequence[on.Claim]:
        """Return the claim of a task whose payment has just settled, and whose submit is waiting.

        Return no event if the service has a preflight or a health check, is not ready, or has no
        slot for the task. The submit then makes those checks, and claims the task itself.
        """
        if admission.phase not in (Phase.RESERVED, Phase.SETTLING) or self._store.stopping:
            return ()
        terms = self._catalog.current(admission)
        if terms.executor_spec.preflight is not None or not self._health.is_ready_unprobed(terms):
            return ()
        holds_slot = rules.holds_slot(admission, transaction.now)
        if not (holds_slot and self._has_slot(transaction, admission.owner, terms, admission)):
            return ()
        return (self._claim(transaction, admission, quote_id),)

    async def release(self, key: Key) -> bool:
        """Give up a reservation. Return False if there is none, or if it has a payment."""
        if (known := self._store.get(key)) is None or known.phase is not Phase.RESERVED:
            return False
        try:
            await self._store.apply(key, on.Release())
        except Refused:
            return False
        return True

    def terms_for(self, caller: Caller | None, brief: Brief) -> Terms | str:
        """Return the terms on which this caller's new brief is admitted, or why it is not."""
        return reasons.invalid_brief(brief) or self._resolve(caller, brief)

    async def preflight(
        self,
        owner: Owner,
        brief: Brief,
        terms: Terms,
        known: Admission | None,
        caller: Caller | None = None,
        *,
        is_submit: bool = False,
    ) -> str | None:
        """Check the worker's health, and return any objection of the schema or of the preflight.

        Raises NoAnswer if the program gave no answer or the worker is loading, and Unhealthy if
        the worker is down.
        """
        spec, offer = terms.executor_spec, terms.offer
        is_paid = is_submit and (known or terms).price is not None
        await self._health.require(terms, is_submit=is_submit, is_paid=is_paid)
        # The input of a task that has a reservation was checked when the reservation was made.
        schema = None if known else await self._inputs.schema(terms)
        if spec.preflight is None and schema is None:
            return None
        if known and known.terms:  # The program is shown the offer that was agreed.
            offer = known.terms.offer
        attachments: list[str] = []
        if sends_files(_origin(owner, known, caller)):
            try:
                attachments = self._files.attachment_names(owner, brief) if schema else []
                brief = await self._files.with_prompt_inline(owner, brief)
            except Refused as error:
                return str(error)
        if schema is not None:
            check = self._inputs.objection(
                owner, offer.service_id, schema, brief.prompt, attachments
            )
            if objection := await check:
                return objection
        if spec.preflight is None:
            return None
        preflight = hook_of(self._catalog.program(spec), spec.preflight)
        question = encode({"owner": str(owner), "offer": offer, "brief": brief})
        try:
            answer = await self._launcher.ask(preflight, question)
        except NoAnswer as error:
            log.warning("the preflight of %r gave no answer: %s", offer.service_id, error)
            raise
        return None if answer.ok else answer.text

    def free_slots(self, db: Db, terms: Terms) -> int:
        """Return how many more tasks the service could take now."""
        service = terms.offer.service_id
        held = admissions.slot_usage(db, service, LOCAL, self._store.now()).held
        return terms.offer.bounds.max_in_flight - held + self._tasks.unrecorded(db, service)

    def start_own(
        self,
        transaction: Transaction,
        owner: Owner,
        brief: Brief,
        terms: Terms,
        hire_price: Money | None = None,
    ) -> None:
        """Claim the run of a market agent, whose price the market holds in its own ledger.

        The caller must have checked in the same transaction that a slot is free. Raises
        FilesRefused.
        """
        new = self._new_admission(transaction, owner, None, brief, replace(terms, price=None))
        transaction.add(replace(new, hire_price=hire_price), self._claim(transaction, new, None))

    def _resolve(self, caller: Caller | None, brief: Brief) -> Terms | str:
        terms = self._catalog.resolve(brief)
        return terms if isinstance(terms, str) else self.access_refusal(caller, terms) or terms

    def access_refusal(self, caller: Caller | None, terms: Terms) -> str | None:
        """Return the reason why the service takes no new task from this caller, if there is one."""
        if terms.offer.service_id == TOP_UP:  # Only a caller that may buy something may prepay.
            priced = (sold for sold in self._catalog.described.values() if sold.prices)
            refusals = [self.access_refusal(caller, sold) for sold in priced]
            return refusals[0] if refusals and all(refusals) else None
        for audience in self._catalog.audiences(terms.offer):
            if refusal := service_refusal(caller, audience):
                return refusal
        return None

    def _proof_refusal(self, admission: Admission, proof: Proof) -> Schematic | None:
        # This node submits a wallet's task itself, and no call from the mesh can name such a task.
        if admission.price is None or admission.owner.kind == "wallet":
            return None
        named, quote_id = admission.payment, proof.quote_id
        if quote_id is not None and (named is None or named.quote_id != quote_id):
            other = self._store.read(lambda db: admissions.by_quote(db, quote_id))
            named = other.payment if other else None
        return rules.proof_refusal(admission, proof, named)

    def _refuse(
        self, transaction: Transaction, admission: Admission | None, brief: Brief, reason: str
    ) -> Ack | Schematic:
        """Refuse a submit for good: release a free reservation, or revoke and refund a paid one."""
        if admission is not None:
            event = on.Release() if admission.price is None else on.Revoke(reasons.shorten(reason))
            if reply := rules.submitted_already(transaction.apply(admission, event), brief):
                return reply
        return Ack.refused(reason)

    def _has_slot(
        self, transaction: Transaction, owner: Owner, terms: Terms, admission: Admission | None
    ) -> bool:
        usage = self._slot_usage(transaction, terms, owner)
        if admission is not None and rules.holds_slot(admission, transaction.now):
            # If the clock was set back, a lapsed reservation seems to hold a slot again although
            # that slot was given away. Counting the running tasks keeps the limit even then.
            return usage.running < self._catalog.highest_max_in_flight(admission)
        if admission is None or admission.price is None:
            has_room = rules.has_room(terms, owner, usage)
            return self.queue.take(transaction.db, owner, terms, has_room=has_room)
        if not (has_slot := rules.has_free_slot(terms, usage)):
            self.queue.keep_slot_for_paid(admission.key, terms)
        return has_slot

    def _slot_usage(self, transaction: Transaction, terms: Terms, owner: Owner) -> SlotUsage:
        """Count a slot as free as soon as its task has ended, even before that is recorded."""
        service = terms.offer.service_id
        usage = admissions.slot_usage(transaction.db, service, owner, transaction.now)
        if ended := self._tasks.unrecorded(transaction.db, service):
            return evolve(usage, held=usage.held - ended, running=usage.running - ended)
        return usage

    def _new_admission(
        self,
        transaction: Transaction,
        owner: Owner,
        caller: Caller | None,
        brief: Brief,
        terms: Terms,
    ) -> Admission:
        entity, origin = caller.entity if caller else None, _origin(owner, None, caller)
        self._files.admit(transaction.db, owner, origin, brief, terms)
        admission_id = self._random(16).hex()
        return lifecycle.reserve(owner, entity, brief, terms, admission_id, transaction.now, origin)

    def _readmit_files(self, transaction: Transaction, admission: Admission, brief: Brief) -> None:
        """A lapsed reservation may have lost its input files, and the room for its result."""
        terms = self._catalog.current(admission)
        self._files.admit(transaction.db, admission.owner, admission.origin, brief, terms)

    def _claim(
        self, transaction: Transaction, admission: Admission, quote_id: str | None
    ) -> on.Claim:
        spec = self._catalog.current(admission).executor_spec
        return on.Claim(quote_id, rules.external_run_for(spec, transaction.now))
