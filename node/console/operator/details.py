"""The page of one sale or one purchase: its input, outcome, progress, money and timeline."""

import re
from codecs import getincrementaldecoder
from contextlib import aclosing
from functools import partial
from typing import Any

from attrs import evolve, frozen
from starlette.types import ASGIApp, Receive, Scope, Send

from tallynode.journal import artifacts
from tallynode.journal.admissions import Admission, Phase
from tallynode.journal.orders import IN_DOUBT, Order, OrderPhase
from tallynode.journal.values import LOCAL, SECOND, History, Money, Owner
from tallynode.node.artifacts.store import Content
from tallynode.node.console import records
from tallynode.node.console.context import PageData, PageRequest
from tallynode.node.console.following import MAX_OUTPUT_BYTES, Reports
from tallynode.node.console.live import IS_MOVING
from tallynode.node.console.operator.acting import buttons_for
from tallynode.node.console.operator.entries import Entry, Sum, find_purchase, find_sale
from tallynode.node.console.operator.explanations import explain
from tallynode.node.requester import lifecycle
from tallynode.node.support.errors import Refused
from tallynode.node.support.web import send_download
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.artifacts import digest_of, inputs_of

MAX_PREVIEW_BYTES = 64 << 10
_PIECE_BYTES = 1 << 20

# A task's files by the name that each has in a URL, which is "result", "prompt" or a slot's number.
# Each has a name for its download, and its content unless that has been deleted.
Files = dict[str, tuple[str, Content | None]]


@frozen
class FileView:
    """One of a task's files. `text` is the start of the file, if the page shows the file's text."""

    slug: str
    name: str
    size: int | None  # This is None if the file has been deleted.
    text: str | None = None

    @property
    def is_cut(self) -> bool:
        return (self.size or 0) > MAX_PREVIEW_BYTES


def _input_files(request: PageRequest, owner: Owner, brief: Brief | None) -> Files:
    files: Files = {}
    store = request.backend.artifacts
    if brief is None:
        return files
    for item in inputs_of(brief):
        held = store.journal.read(
            partial(
                artifacts.held,
                owner=owner,
                task_id=brief.task_id,
                slot=item.slot,
                digest=item.digest,
            )
        )
        found, name = held or (store.find(owner, item.digest), "")
        content = store.content(found) if found and found.state == "whole" else None
        slug = "prompt" if item.is_prompt else str(item.slot)
        files[slug] = "input.txt" if item.is_prompt else name or f"file {item.slot + 1}", content
    return files


def _sale_files(request: PageRequest, sale: Admission) -> Files:
    files = _input_files(request, sale.owner, sale.brief)
    if sale.outcome is not None and sale.outcome.result_ref is not None:
        stored = request.backend.provider.files.output(sale)
        files["result"] = "result", stored or Content.of(sale.outcome.result_ref.encode())
    return files


def _purchase_files(request: PageRequest, order: Order) -> Files:
    files, store = _input_files(request, LOCAL, order.brief), request.backend.artifacts
    if order.state is None or (ref := order.state.result_ref) is None or order.download == "due":
        return files
    if (digest := digest_of(ref)) is None or order.download == "text":
        return files | {"result": ("result", Content.of(ref.encode()))}
    found = store.find(LOCAL, digest) if order.download == "kept" else None
    content = store.content(found) if found and found.state == "whole" else None
    return files | {"result": ("result", content)}


async def _view(slug: str, name: str, content: Content | None) -> FileView:
    view = FileView(slug, name, content.size if content else None)
    if content is None or slug.isdigit():
        return view
    start = await content.read(0, MAX_PREVIEW_BYTES)
    try:
        text = getincrementaldecoder("utf-8")().decode(start, final=not view.is_cut)
    except UnicodeDecodeError:
        return view
    return view if "\0" in text else evolve(view, text=text)


def _timeline(request: PageRequest, history: History, price: Money | None) -> list[tuple[int, str]]:
    """Rewrite the amounts in a history, which are in atomic units, in the token's units."""
    if price is not None:
        unit = request.unit(price.network, price.asset)
        amount = re.compile(rf"(?<![0-9.])([0-9]{{1,39}}) {re.escape(price.asset)}")
        history = tuple((at, amount.sub(lambda m: unit.show(m[1]), note)) for at, note in history)
    return [(at // SECOND, note) for at, note in history]


async def _common(entry: Entry[Any], brief: Brief | None, files: Files) -> PageData:
    views = {slug: await _view(slug, *file) for slug, file in files.items()}
    return {
        "entry": entry,
        "buttons": buttons_for(entry),
        "explanation": explain(entry),
        "prompt": brief and brief.prompt,
        "input_fields": brief and records.input_fields(brief),
        "long_prompt": views.pop("prompt", None),
        "result": views.pop("result", None),
        "attachments": list(views.values()),
    }


def _money_rows(
    entry: Entry[Any], paid: int, charged: int, net_label: str
) -> list[tuple[str, Sum]]:
    if entry.price is None:
        return []
    if entry.service in records.TRANSFER_TITLES:
        return [("Amount", entry.price)]
    unit, rows = entry.price.unit, [("Price", entry.price)]
    if paid != charged:
        is_owed = entry.payment == records.PAYMENTS["refund_owed"]
        rows.append(("Refund owed" if is_owed else "Refunded", Sum(paid - charged, unit)))
    return [*rows, (net_label, Sum(charged, unit))] if paid else rows


def _sale_reports(request: PageRequest, sale: Admission) -> Reports | None:
    live = request.backend.provider.tasks.live.get(sale.key)
    if sale.phase is not Phase.RUNNING or live is None:
        return None
    reports = Reports(output=bytes(live.output[-MAX_OUTPUT_BYTES:]), log=live.log)
    if live.progress:
        reports.fraction, reports.text = live.progress[-1].fraction, live.progress[-1].text
    return reports


async def sale(request: PageRequest) -> PageData:
    entry = find_sale(request, request.item_id)
    sale, payment = entry.record, entry.record.payment
    reports = _sale_reports(request, sale)
    paid = payment.price.units if payment and payment.has_settled else 0
    return await _common(entry, sale.brief, _sale_files(request, sale)) | {
        IS_MOVING: sale.phase is Phase.RUNNING,
        "task_id": sale.task_id,
        "party_filter": str(sale.owner),
        "revision": sale.revision,
        "is_retired": sale.phase is Phase.RETIRED,
        "failure": records.sale_error(sale),
        "waiting": None,
        "question": None,
        "reports": reports,
        "log": reports.log if reports else sale.log,
        "money": _money_rows(entry, paid, payment.charged if payment else 0, "Earned"),
        "network": payment and payment.price.network,
        "transaction": payment and payment.known_transaction,
        "timeline": _timeline(request, sale.history, payment.price if payment else sale.price),
    }


def _why_waiting(request: PageRequest, order: Order) -> str | None:
    if (place := request.backend.requester.place(order.key)) is not None:
        return place.reason or f"the seller is busy, and this is number {place.number} in its queue"
    if order.download == "due":
        return "the result is being downloaded"
    if order.phase is OrderPhase.AWAITING:
        return "this price needs your approval, and nothing has been paid yet"
    is_moving = lifecycle.next_step(order) is not None
    return order.refusal.message if order.refusal and is_moving else None


async def purchase(request: PageRequest) -> PageData:
    entry = find_purchase(request, request.item_id)
    order, reports = entry.record, None
    if order.phase is OrderPhase.SUBMITTED and not order.restored:
        # Reading partial output can affect a refund, so the output is shown only on request.
        with_output = "output" in request.query
        reports = evolve(request.backend.followed.reports(order.key, with_output=with_output))
    price = order.quoted.price if order.quoted else None
    is_refunded = order.phase is OrderPhase.REFUNDED
    is_paid = is_refunded or (order.spent_on is not None and order.phase not in IN_DOUBT)
    paid = price.units if price and is_paid else 0
    waiting, failure = _why_waiting(request, order), records.purchase_error(order)
    return await _common(entry, order.brief, _purchase_files(request, order)) | {
        IS_MOVING: lifecycle.next_step(order) is not None and not entry.is_unresolved,
        "task_id": order.brief.task_id,
        "party_filter": str(order.provider),
        "revision": order.offer and order.offer.revision,
        "is_retired": False,
        "failure": None if waiting else failure,
        "waiting": None if entry.is_unresolved else waiting,
        "question": lifecycle.open_question(order),
        "reports": reports,
        "log": "",
        "money": _money_rows(entry, paid, order.charged if paid else 0, "Spent"),
        "network": price and price.network,
        "transaction": order.transaction,
        "timeline": _timeline(request, order.history, price),
    }


def _download(request: PageRequest, files: Files) -> ASGIApp:
    name, found = files.get(request.path_params["file"], ("", None))
    if (content := found) is None:
        raise Refused("no_such_file", "this file is not kept on this node")

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        offsets = range(0, content.size, _PIECE_BYTES)
        pieces = (await content.read(offset, _PIECE_BYTES) for offset in offsets)
        async with aclosing(pieces):
            await send_download(scope, send, name, content.size, pieces)

    return respond


async def sale_file(request: PageRequest) -> ASGIApp:
    return _download(request, _sale_files(request, find_sale(request, request.item_id).record))


async def purchase_file(request: PageRequest) -> ASGIApp:
    order = find_purchase(request, request.item_id).record
    return _download(request, _purchase_files(request, order))
