"""Routes for what this node sold."""

from typing import Any

from msgspec import Struct

from tallynode.journal import admissions
from tallynode.journal.admissions import Key, Phase
from tallynode.node.admin.http.routing import Problem, Raw, Route
from tallynode.node.admin.params import PageParams, Params, Text, cursor, owner_named
from tallynode.node.admin.routes.artifacts import Range, read_range
from tallynode.node.admin.views import TaskDetail, TaskView, moments, task_fields, without_text
from tallynode.node.artifacts.store import Content
from tallynode.node.daemon import Node
from tallynode.node.settlement.resolution import Finding
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a.documents import State


class TaskKey(Params):
    owner: Text
    task_id: Text


class TaskRange(Range, kw_only=True):
    owner: Text
    task_id: Text


class TaskResolution(TaskKey):
    """Exactly one of the two."""

    completed: Text | None = None
    failed: Text | None = None


class PaymentFinding(TaskKey):
    finding: Finding
    transaction: Text | None = None


class TaskPage(Struct):
    items: list[TaskView]
    next: str | None


def routes(node: Node) -> list[Route[Any, Any]]:
    def key(params: TaskKey | TaskRange) -> Key:
        return owner_named(node.config, params.owner), params.task_id

    async def tasks(params: PageParams) -> TaskPage:
        rows = node.journal.read(lambda db: admissions.page(db, params.after, params.limit))
        return TaskPage(
            [TaskView(**task_fields(node.config, it)) for _, it in rows], cursor(rows, params)
        )

    async def bare(params: PageParams) -> TaskPage:
        page = await tasks(params)
        return TaskPage([without_text(it) for it in page.items], page.next)

    async def show(params: TaskKey) -> TaskDetail:
        it = node.provider.operator.require(key(params))
        return TaskDetail(
            **task_fields(node.config, it),
            log=it.log,
            billing_event=it.payment.billing_event if it.payment else None,
            refund_note=it.payment.refund_note if it.payment else None,
            history=moments(it.history),
        )

    async def output(params: TaskRange) -> Raw:
        it = node.provider.operator.require(key(params))
        if it.phase is not Phase.FINISHED:
            raise Refused("no_output", f"a task that is {it.phase} has no output")
        return await read_range(node.provider.files.output(it) or Content.of(b""), params)

    async def resolve(params: TaskResolution) -> TaskView:
        if (params.completed is None) == (params.failed is None):
            raise Problem(400, "bad_request", "give exactly one of `completed` and `failed`")
        if params.failed is None:
            outcome = State("completed", result_ref=params.completed)
        else:
            outcome = State("failed", error=params.failed)
        return TaskView(
            **task_fields(node.config, await node.provider.operator.resolve(key(params), outcome))
        )

    async def refund(params: TaskKey) -> TaskView:
        return TaskView(
            **task_fields(node.config, await node.provider.operator.refund(key(params)))
        )

    async def payment(params: PaymentFinding) -> TaskView:
        it = await node.provider.operator.decide_payment(
            key(params), params.finding, params.transaction
        )
        return TaskView(**task_fields(node.config, it))

    async def forget(params: TaskKey) -> TaskView:
        return TaskView(
            **task_fields(node.config, await node.provider.operator.forget(key(params)))
        )

    return [
        Route("GET", "/v1/tasks", "Tasks sold, oldest first.", PageParams, TaskPage, tasks, bare),
        Route("GET", "/v1/tasks/show", "One task, with its history.", TaskKey, TaskDetail, show),
        Route("GET", "/v1/tasks/output", "A task's whole output.", TaskRange, Raw, output),
        Route(
            "POST",
            "/v1/tasks/resolve",
            "Record how a task ended. Never launches or refunds it.",
            TaskResolution,
            TaskView,
            resolve,
        ),
        Route("POST", "/v1/tasks/refund", "Return a payment, once.", TaskKey, TaskView, refund),
        Route(
            "POST",
            "/v1/tasks/payment",
            "Record what became of a real payment or refund that has no verdict.",
            PaymentFinding,
            TaskView,
            payment,
        ),
        Route("POST", "/v1/tasks/forget", "Retire a result now.", TaskKey, TaskView, forget),
    ]
