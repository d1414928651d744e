"""The routes for the tasks that this node sold."""

from collections.abc import Callable

from msgspec.structs import asdict

from tallynode.config.model import Config
from tallynode.journal import admissions
from tallynode.journal.admissions import Key, Phase
from tallynode.journal.writer import Journal
from tallynode.node.admin.http.routing import Problem, Route, Routes
from tallynode.node.admin.params import next_cursor, owner_named
from tallynode.node.admin.routes.artifacts import read_range
from tallynode.node.admin.views import history_view, task_view, without_text
from tallynode.node.artifacts.store import Content
from tallynode.node.provider.provider import Provider
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State
from tallynode.wire.admin import tasks as api
from tallynode.wire.admin.endpoint import PageRequest


def routes(config: Callable[[], Config], journal: Journal, provider: Provider) -> Routes:
    operator = provider.operator

    def key(request: api.TaskKey | api.OutputRange) -> Key:
        return owner_named(config(), request.owner), request.task_id

    async def page(request: PageRequest) -> api.TaskPage:
        rows = journal.read(lambda db: admissions.page(db, request.after, request.limit))
        items = [task_view(config(), admission) for _, admission in rows]
        return api.TaskPage(items, next_cursor(rows, request))

    async def page_without_text(request: PageRequest) -> api.TaskPage:
        whole = await page(request)
        return api.TaskPage([without_text(view) for view in whole.items], whole.next)

    async def show(request: api.TaskKey) -> api.TaskDetail:
        admission = operator.require(key(request))
        payment = admission.payment
        return api.TaskDetail(
            **asdict(task_view(config(), admission)),
            log=admission.log,
            billing_event=payment.billing_event if payment else None,
            refund_note=payment.refund_note if payment else None,
            history=history_view(admission.history),
        )

    async def output(request: api.OutputRange) -> bytes:
        admission = operator.require(key(request))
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

    async def decide_payment(request: api.PaymentFinding) -> api.TaskView:
        decided = await operator.decide_payment(key(request), request.finding, request.transaction)
        return task_view(config(), decided)

    async def forget(request: api.TaskKey) -> api.TaskView:
        return task_view(config(), await operator.forget(key(request)))

    return [
        Route(api.LIST, page, read_only_handler=page_without_text),
        Route(api.SHOW, show),
        Route(api.OUTPUT, output),
        Route(api.RESOLVE, resolve),
        Route(api.REFUND, refund),
        Route(api.PAYMENT, decide_payment),
        Route(api.FORGET, forget),
    ]
