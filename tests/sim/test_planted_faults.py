"""The checker can fail: each fault is planted in the real code, and must be named correctly."""

from contextlib import suppress

import pytest
import trio
from attrs import evolve
from msgspec.structs import replace

from tallynode.journal import admissions, schema
from tallynode.journal import prepaid as accounts
from tallynode.journal.admissions import ExternalRun, Phase
from tallynode.journal.orders import OrderPhase
from tallynode.journal.values import Owner
from tallynode.node.executors.launcher import Outcome
from tallynode.node.executors.worker.pool import WorkerPool
from tallynode.node.executors.worker.process import PendingJob
from tallynode.node.provider import events as on
from tallynode.node.provider import launch, lifecycle, programs, recovery, refund_notes, rules, stop
from tallynode.node.provider.events import Effect
from tallynode.node.provider.launch import TaskLauncher
from tallynode.node.provider.prepaid import vouchers
from tallynode.node.provider.prepaid.vouchers import Vouchers
from tallynode.node.provider.reattach import ExternalRunTracker
from tallynode.node.provider.services import TaskServices
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.requester import lifecycle as buying
from tallynode.node.requester import spend_policy
from tallynode.node.requester.refusals import StepError
from tallynode.node.requester.steps import Steps, _Attempt
from tallynode.wire.a2a.bodies import unwrap
from tests.sim import external_work, faults, prepaying, simulation, users, workers

MOST_SEEDS = 200  # Each stops at the first seed that shows its fault, usually one of the first ten.


def without_the_paid_launch_trigger(patch):
    """The journal itself refuses an unpaid launch, which would hide the fault from the checker."""
    patch.setitem(schema._STEPS, 3, schema._STEPS[3] + "DROP TRIGGER launch_is_paid;")
    patch.setattr(simulation, "blank_journal", simulation.blank_journal.__wrapped__)


def with_long_tasks(patch, *, external):
    """Give every seed long tasks, on workers or on external servers, so that few seeds suffice."""
    patch.setattr(users, "SHARE_OF_DISTURBED", 1)
    patch.setattr(workers, "SHARE_OF_SERVICES", 1)
    patch.setattr(external_work, "SHARE_OF_SERVICES", 1 if external else 0)


def with_frequent(patch, *kinds):
    """Give every seed these kinds of fault and no others, so that few seeds suffice."""
    patch.setattr(faults, "chances", lambda rng: dict.fromkeys(kinds, 0.3))


def with_disturbance(patch, disturbance):
    """Disturb long tasks on workers in this way only, so that few seeds suffice."""
    with_long_tasks(patch, external=False)
    patch.setattr(users, "_DISTURBANCES", (disturbance,))


def with_prepaying(patch, *kinds):
    """Let buyers prepay in every seed, with only these faults, so that few seeds suffice."""
    with_frequent(patch, *(kind for kind in kinds if kind not in prepaying.COPY_CHANCES))
    patch.setattr(prepaying, "SHARE_OF_SEEDS", 1)
    copies = {kind: 1 for kind in kinds if kind in prepaying.COPY_CHANCES}
    patch.setattr(prepaying, "COPY_CHANCES", copies)


def launch_before_the_claim_is_synced(patch):
    apply, change = Transaction.apply, AdmissionStore.change

    def remember_the_store(store, decide):
        def decide_with_store(transaction):
            transaction.store = store
            return decide(transaction)

        return change(store, decide_with_store)

    def apply_and_launch(transaction, old, *events):
        new = apply(transaction, old, *events)
        if events and isinstance(events[-1], on.Claim) and new.phase is Phase.RUNNING:
            transaction._changes.pop()
            transaction.store._after_commit(old, new, Effect.LAUNCH)
        return new

    patch.setattr(AdmissionStore, "change", remember_the_store)
    patch.setattr(Transaction, "apply", apply_and_launch)


def refund_one_unit_too_little(patch):
    patch.setattr(workers, "SHARE_OF_SERVICES", 1)
    patch.setattr(workers, "SHARE_METERED", 1)
    with_remainder = launch.with_remainder

    def one_less(*arguments):
        outcome, remainder = with_remainder(*arguments)
        return outcome, max(0, remainder - 1)

    patch.setattr(launch, "with_remainder", one_less)


def relaunch_after_a_restart(patch):
    with_frequent(patch, "crash at launch")

    async def leave_running(store):
        """What is still `running` is then taken for a claim that was never started."""

    patch.setattr(recovery, "recover", leave_running)


def quote_again_on_retry(patch):
    with_frequent(patch, "crash after moving money", "settler declines", "write lost")
    real_purchase = Steps._purchase

    async def purchase(steps, key, send, **options):
        order = steps._orders.require(key)
        if order.phase is OrderPhase.PAYING and order.refusal and not order.is_prepaid:
            client = steps._providers.get(order.provider)
            with suppress(StepError):
                attempt = _Attempt(None, None, False)
                fresh = await steps._reserve(client, order.brief, order.offer, attempt)
                await client.pay(fresh.quoted)
        return await real_purchase(steps, key, send, **options)

    patch.setattr(Steps, "_purchase", purchase)


def skip_redemption(patch):
    with_frequent(patch)
    without_the_paid_launch_trigger(patch)
    patch.setattr(rules, "proof_refusal", lambda admission, proof, named: None)
    patch.setattr(lifecycle, "_may_launch", lambda admission, quote_id: not admission.launched)


def refund_without_barring_the_launch(patch):
    with_frequent(patch)
    patch.setattr(users, "_SCRIPTS", ("prepare purchase operator submit",))
    without_the_paid_launch_trigger(patch)
    transition = lifecycle._transition

    def leave_open(admission, event, now):
        result = transition(admission, event, now)
        if isinstance(event, on.Refund) and admission.phase in lifecycle.AWAITING_SUBMIT:
            return evolve(result, changes={"payment": result.changes["payment"]})
        return result

    patch.setattr(lifecycle, "_transition", leave_open)
    patch.setattr(lifecycle, "_may_launch", lambda admission, quote_id: not admission.launched)


def pay_before_the_payload_is_stored(patch):
    real_purchase = Steps._purchase

    async def purchase(steps, key, send, **options):
        order = steps._orders.require(key)
        if order.phase is OrderPhase.PREPARED and order.quoted and not order.is_prepaid:
            await steps._providers.get(order.provider).pay(order.quoted)
        return await real_purchase(steps, key, send, **options)

    patch.setattr(Steps, "_purchase", purchase)


def keep_interrupted_tasks_out_of_the_queue(patch):
    queue_from = lifecycle._unresolved_since
    patch.setattr(
        lifecycle,
        "_unresolved_since",
        lambda admission: None if admission.phase is Phase.INTERRUPTED else queue_from(admission),
    )


def stop_counting_a_paid_order(patch):
    change = buying._transition

    def release(order, event, now):
        result = change(order, event, now)
        if result and result.changes.get("phase") is OrderPhase.PAID:
            result.changes["spent_on"] = None
        return result

    patch.setattr(buying, "_transition", release)


def find_tasks_by_id_alone(patch):
    with_frequent(patch)
    patch.setattr(users, "_TASK_IDS", ("t0",))
    patch.setattr(users, "SHARE_OF_DISTURBED", 0)  # Such a purchase needs three task ids.

    def anyones(services, request):
        task_id = unwrap(request.body, str)
        everything = services._store.read(lambda db: list(admissions.everything(db)))
        keys = [admission.key for admission in everything if admission.task_id == task_id]
        return keys[0] if keys else (Owner.peer(request.peer), task_id)

    patch.setattr(TaskServices, "_key", anyones)
    patch.setattr("tallynode.node.provider.services.owned", lambda caller, admission: admission)


def cancel_tasks_by_id_alone(patch):
    """A cancel also reaches the tasks of other buyers that have the same task id."""
    real_cancel = TaskServices._cancel

    async def probe_from_every_host(sim, seller):
        for host in sim.hosts.values():
            if host is not seller:
                await users.probe_others_task(sim, host, seller)

    async def cancel(services, request):
        for admission in services._store.read(lambda db: list(admissions.everything(db))):
            if admission.task_id == unwrap(request.body, str):
                services._tasks.cancel(admission.key)
        return await real_cancel(services, request)

    with_disturbance(patch, probe_from_every_host)
    with_frequent(patch)
    patch.setattr(TaskServices, "_cancel", cancel)


def ignore_capacity(patch):
    patch.setattr(rules, "has_free_slot", lambda terms, load: True)


def ignore_the_daily_limit(patch):
    patch.setattr("tallynode.journal.orders.spent", lambda db, day, price: 0)


def start_outside_work_again(patch):
    with_long_tasks(patch, external=True)
    patch.setattr(ExternalRun, "resumed", property(lambda run: False, lambda run, value: None))


def give_up_on_outside_work(patch):
    with_long_tasks(patch, external=True)

    async def give_up(follower, job):
        return Outcome("lost")

    patch.setattr(ExternalRunTracker, "_abort", give_up)


def never_send_refund_notes(patch):
    async def keep(store, mesh, peer, admission):
        return False

    patch.setattr(refund_notes, "_deliver", keep)


def raise_in_a_handler(patch):
    async def broken(services, request):
        raise ZeroDivisionError

    patch.setattr(TaskServices, "_cancel", broken)


def never_refund_interrupted_work(patch):
    patch.setattr(lifecycle, "_refund_deadline", lambda admission, now: None)


def never_download_results(patch):
    next_step = buying.next_step
    patch.setattr(buying, "next_step", lambda order: None if order.download else next_step(order))


def stop_without_waiting(patch):
    with_disturbance(patch, faults.stop)
    with_frequent(patch)
    patch.setattr(TaskLauncher, "running", property(lambda tasks: []))
    patch.setattr(stop, "JOURNAL_SECS", 0)


def count_time_in_the_queue(patch):
    """A task's time runs from when the pool got the task, and not from when a worker began it."""
    with_long_tasks(patch, external=False)
    with_frequent(patch)
    run, begin, deadlines = WorkerPool.run, PendingJob.begin, {}

    async def note_deadline(pool, job, cancel, report):
        deadlines[job.id] = trio.current_time() + job.timeout_secs
        return await run(pool, job, cancel, report)

    def begin_late(pending):
        begin(pending)
        pending.deadline = pending.wait_scope.deadline = deadlines[pending.job.id]

    patch.setattr(WorkerPool, "run", note_deadline)
    patch.setattr(PendingJob, "begin", begin_late)


def keep_workers_across_revisions(patch):
    with_disturbance(patch, faults.reload)
    with_frequent(patch)
    patch.setattr(programs, "_version", lambda services: "")


def _on_a_replay(patch, act):
    """Call `act` in the transaction that finds a voucher to have been taken already."""
    with_prepaying(patch, "voucher replayed")
    refuse = Vouchers._refuse

    def act_and_answer(self, caller, key, voucher, voucher_id, refusal, transaction):
        admission = transaction.find(key)
        if vouchers._receipt_in(admission, voucher_id) and admission.payment.state == "settled":
            act(transaction, admission)
        return refuse(self, caller, key, voucher, voucher_id, refusal, transaction)

    patch.setattr(Vouchers, "_refuse", act_and_answer)


def debit_a_replayed_voucher_again(patch):
    def debit(transaction, admission):
        posting = admissions.posting_of(admission)
        if accounts.get(transaction.db, posting.key).balance >= admission.price.units:
            accounts.post(transaction.db, None, posting, transaction.now)

    _on_a_replay(patch, debit)


def run_a_replayed_voucher_again(patch):
    def run(transaction, admission):
        if admission.launched and admission.phase is Phase.FINISHED:
            started = claims[admission.key]
            admissions.save(transaction.db, admission, started)
            transaction._changes.append((admission, started, Effect.LAUNCH))

    claims, step = {}, lifecycle.step

    def remember_claims(old, event, now):
        new, effect = step(old, event, now)
        if effect is Effect.LAUNCH:
            claims[new.key] = new
        return new, effect

    patch.setattr(lifecycle, "step", remember_claims)
    _on_a_replay(patch, run)


def accept_a_voucher_for_another_brief(patch):
    class AnyCommitment(str):
        def __ne__(self, other):
            return False

    def take_any(self, caller, brief, voucher, *rest):
        return take(self, caller, brief, replace(voucher, commitment=AnyCommitment()), *rest)

    take = Vouchers._take
    with_prepaying(patch, "voucher sent with another brief")
    patch.setattr(Vouchers, "_take", take_any)


def forget_refused_vouchers(patch):
    def refuse_and_forget(self, *arguments):
        response = refuse(self, *arguments)
        self._refused.clear()
        return response

    refuse = Vouchers._refuse
    with_prepaying(patch, "voucher replayed", "preflight refuses")
    patch.setattr(Vouchers, "_refuse", refuse_and_forget)


def never_credit_a_refund(patch):
    def without_refund(admission):
        if admission.payment and admission.payment.prepaid == "task":
            admission = replace(admission, payment=admission.payment.changed(state="settled"))
        return posting_of(admission)

    posting_of = admissions.posting_of
    with_prepaying(patch)
    patch.setattr(admissions, "posting_of", without_refund)


def leave_balances_out_of_the_daily_limit(patch):
    with_prepaying(patch)
    patch.setattr(spend_policy, "room_today", lambda db, limit, now: limit.max_per_day)


@pytest.mark.parametrize(
    ("plant", "invariants"),
    [
        (launch_before_the_claim_is_synced, ("Durable",)),
        (relaunch_after_a_restart, ("Once",)),
        (refund_one_unit_too_little, ("Accounted",)),
        (start_outside_work_again, ("Once",)),
        (give_up_on_outside_work, ("Re-attaches",)),
        (quote_again_on_retry, ("One charge",)),
        (skip_redemption, ("Paid",)),
        # A refunded task that stays open can launch unpaid, and can also be refunded twice.
        (refund_without_barring_the_launch, ("Paid", "Accounted")),
        (pay_before_the_payload_is_stored, ("Durable",)),
        (keep_interrupted_tasks_out_of_the_queue, ("Accounted",)),
        (stop_counting_a_paid_order, ("Accounted",)),
        # A buyer who is shown the task of another buyer may also lose its own result.
        (find_tasks_by_id_alone, ("Owned", "Fair")),
        (cancel_tasks_by_id_alone, ("Owned",)),
        (ignore_capacity, ("Capacity",)),
        (ignore_the_daily_limit, ("Spend",)),
        (never_send_refund_notes, ("Settles",)),
        (never_refund_interrupted_work, ("Fair",)),
        (never_download_results, ("Fair",)),
        (stop_without_waiting, ("Fair",)),
        (count_time_in_the_queue, ("Fair",)),
        (keep_workers_across_revisions, ("Deploys",)),
        (raise_in_a_handler, ("No traceback",)),
        (debit_a_replayed_voucher_again, ("One charge",)),
        (run_a_replayed_voucher_again, ("Once",)),
        (accept_a_voucher_for_another_brief, ("Paid",)),
        (forget_refused_vouchers, ("Accounted",)),
        (never_credit_a_refund, ("Accounted",)),
        (leave_balances_out_of_the_daily_limit, ("Spend",)),
    ],
    ids=lambda value: getattr(value, "__name__", None) or " or ".join(value),
)
def test_the_checker_catches(plant, invariants, monkeypatch):
    plant(monkeypatch)
    outcomes = map(simulation.simulate, range(MOST_SEEDS))
    caught = next((outcome for outcome in outcomes if outcome.invariant), None)
    assert caught is not None
    print(caught)
    assert caught.invariant in invariants, caught
    assert f"python -m tests.sim --replay {caught.seed}" in str(caught)
