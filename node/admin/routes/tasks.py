"""The routes for the tasks that this node sold."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import asdict

from tallynode.config.model import Config
from tallynode.journal import admissions, orders
from tallynode.journal.admissions import Admission, Key, Phase
from tallynode.journal.queues import TASKS
from tallynode.journal.writer import Journal
from tallynode.node.admin.following import stream_of
from tallynode.node.admin.http.routing import LineStream, Problem, Route, Routes
from tallynode.node.admin.params import filtered_page, owner_named
from tallynode.node.admin.routes.artifacts import read_range
from tallynode.node.admin.views import history_view, order_view, task_state, task_view, without_text
from tallynode.node.artifacts.store import Content
from tallynode.node.provider import lifecycle
from tallynode.node.provider.provider import Provider
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tallynode.wire.admin import follow
from tallynode.wire.admin import tasks as api

MAX_SHOWN_PROMPT = 4096  # In characters.


def _cursor(position: int | None) -> str | None:
    return None if position is None else str(position)


def routes(config: Callable[[], Config], journal: Journal, provider: Provider) -> Routes:
    operator = provider.operator

    def key(request: api.TaskKey | api.OutputRange) -> Key:
        return owner_named(config(), request.owner), request.task_id

    async def page(request: api.TaskFilter) -> api.TaskPage:
        owner = None if request.owner is None else owner_named(config(), request.owner)

        def is_wanted(admission: Admission) -> bool:
            payment = admission.payment.state if admission.payment else None
            return (
                request.service in (None, admission.service)
                and owner in (None, admission.owner)
                and request.state in (None, task_state(admission))
                and request.payment in (None, payment)
            )

        found, last = journal.read(
            lambda db: filtered_page(
                partial(admissions.page, db), is_wanted, request.after, request.limit
            )
        )
        return api.TaskPage([task_view(config(), admission) for admission in found], _cursor(last))

    async def page_without_text(request: api.TaskFilter) -> api.TaskPage:
        whole = await page(request)
        return api.TaskPage([without_text(view) for view in whole.items], whole.next)

    def by_prefix(wanted: Key) -> Admission:
        """Only the routes that change nothing take the beginning of a task id."""
        found = journal.read(lambda db: admissions.beginning_with(db, wanted, 2)) or [wanted]
        if found[0] != wanted and len(found) > 1:
            raise Refused("ambiguous_task_id", f"several task ids begin with {wanted[1]!r}")
        return operator.require(found[0])

    async def show(request: api.TaskKey) -> api.TaskDetail:
        admission = by_prefix(key(request))
        payment, running = admission.payment, provider.tasks.live.get(admission.key)
        bought = journal.read(partial(orders.for_task, admission_id=admission.admission_id))
        prompt, attachments = await provider.files.input_summary(admission, MAX_SHOWN_PROMPT + 1)
        return api.TaskDetail(
            **asdict(task_view(config(), admission)),
            prompt=prompt and prompt[:MAX_SHOWN_PROMPT],
            prompt_is_cut=len(prompt or "") > MAX_SHOWN_PROMPT,
            attachments=attachments,
            log=running.log if running and admission.phase is Phase.RUNNING else admission.log,
            purchases=[without_text(order_view(config(), order)) for order in bought],
            billing_event=payment.billing_event if payment else None,
            refund_note=payment.refund_note if payment else None,
            history=history_view(admission.history),
        )

    async def follow_task(request: api.TaskKey) -> LineStream:
        if (admission := by_prefix(key(request))).phase in lifecycle.OPEN:
            raise Refused("wrong_state", f"a task that is {admission.phase} has not begun to run")

        async def ended() -> follow.TaskEndedEvent:
            return follow.TaskEndedEvent(task_view(config(), operator.require(admission.key)))

        return stream_of(provider.follow(admission.key), ended)

    async def output(request: api.OutputRange) -> bytes:
        admission = by_prefix(key(request))
        if admission.phase is not Phase.FINISHED:
            raise Refused("no_output", f"a task that is {admission.phase} has no output")
        return await read_range(provider.files.output(admission) or Content.of(b""), request)

    async def resolve(request: api.TaskResolution) -> api.TaskView:
        if (request.completed is None) == (request.failed is None):
            raise Problem(400, "bad_request", "give exactly one of `completed` and `failed`")
        if request.failed is None:
            outcome = State("completed", result_ref=request.completed)
        else:
            outcome = State("failed", error=request.failed)
        return task_view(config(), await operator.resolve(key(request), outcome))

    async def refund(request: api.TaskKey) -> api.TaskView:
        return task_view(config(), await operator.refund(key(request)))

    def report(results: dict[Key, Admission | Refused], last: int | None) -> api.RefundReport:
        reply = api.RefundReport([], _cursor(last), [])
        for (owner, task_id), result in results.items():
            if isinstance(result, Refused):
                reply.refused.append(
                    api.RefundRefusal(str(owner), task_id, result.code, str(result))
                )
            else:
                reply.items.append(task_view(config(), result))
        return reply

    async def refund_many(request: api.ManyTasks) -> api.RefundReport:
        return report(await operator.refund_many([key(task) for task in request.tasks]), None)

    async def refund_unresolved(request: api.UnresolvedTasks) -> api.RefundReport:
        found, last = journal.read(
            lambda db: filtered_page(
                partial(TASKS.page, db, provider.store.now()),
                lambda admission: request.service in (None, admission.service),
                request.after,
                min(request.limit, api.MAX_REFUNDS_AT_ONCE),
            )
        )
        keys = [admission.key for admission in found]
        return report(await operator.refund_many(keys, only_unresolved=True), last)

    async def decide_payment(request: api.PaymentFinding) -> api.TaskView:
        decided = await operator.decide_payment(key(request), request.finding, request.transaction)
        return task_view(config(), decided)

    async def cancel(request: api.TaskKey) -> api.TaskView:
        return task_view(config(), await operator.cancel(key(request)))

    async def forget(request: api.TaskKey) -> api.TaskView:
        return task_view(config(), await operator.forget(key(request)))

    return [
        Route(api.LIST, page, read_only_handler=page_without_text),
        Route(api.SHOW, show),
        Route(follow.TASK, follow_task),
        Route(api.OUTPUT, output),
        Route(api.RESOLVE, resolve),
        Route(api.REFUND, refund),
        Route(api.REFUND_MANY, refund_many),
        Route(api.REFUND_UNRESOLVED, refund_unresolved),
        Route(api.PAYMENT, decide_payment),
        Route(api.CANCEL, cancel),
        Route(api.FORGET, forget),
    ]
