"""The page on which the operator fills in a service's input, sees the price, and buys."""

import re

import trio
from blake3 import blake3

from tallynode.journal.orders import OrderPhase
from tallynode.node.console.catalog import FullOffer
from tallynode.node.console.context import PageData, PageRequest
from tallynode.node.console.forms import FieldError, Form, Upload
from tallynode.node.console.operator import schema_form
from tallynode.node.console.operator.entries import node_name, purchase_id
from tallynode.node.console.operator.prices import Price, best_price
from tallynode.node.console.uploads import store_uploads
from tallynode.node.support.errors import Refused
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief
from tallynode.wire.errors import Malformed
from tallynode.wire.json_codec import MAX_U64, decode
from tallynode.wire.payments import mock
from tallynode.wire.typed_input import Schema

# Once a purchase is stored, the operator waits at most this long before its page is shown.
ACCEPT_WAIT_SECS = 5.0


def _seller_and_service(request: PageRequest) -> tuple[int, str]:
    node, service = request.path_params["node"], request.path_params["service"]
    try:
        if re.fullmatch("[0-9]{1,20}", node) and int(node) <= MAX_U64:
            return int(node), bytes.fromhex(service).decode()
    except ValueError:
        pass
    raise Refused("no_such_service", "there is no such service")


def _schema(full: FullOffer) -> Schema | None:
    """Return the schema, if the service has one from which a form can be made."""
    if full.details is None or full.details.input_schema is None:
        return None
    try:
        schema: Schema = decode(full.details.input_schema.encode(), dict)
    except Malformed:
        return None
    return None if schema_form.controls_of(schema) is None else schema


async def read(request: PageRequest) -> PageData:
    seller, service = _seller_and_service(request)
    full = await request.backend.catalog.full_offer(seller, service)
    schema, details = _schema(full), full.details
    return {
        "offer": full.offer,
        "details": details,
        "seller": node_name(request, seller),
        "price": best_price(request, full.offer),
        "controls": None if schema is None else schema_form.controls_of(schema),
        "is_loading": bool(details and details.typed and details.input_schema is None),
    }


def _confirm(request: PageRequest, form: Form, seller: int, price: Price, amount: int) -> None:
    shown, name = price.unit.show(amount), node_name(request, seller)
    rest = " The part that the task does not use comes back." if price.is_metered else ""
    form.confirm(
        f"Buy for {'up to ' * price.is_metered}{shown}?",
        f"This node pays {shown} to {name} before the work starts.{rest}",
        f"Pay {shown}",
    )


def _agreed_cap(request: PageRequest, form: Form, seller: int, full: FullOffer, size: int) -> str:
    """Have the operator agree to the price of this input, and return that price as a cap."""
    if (price := best_price(request, full.offer)) is None:
        return "0"
    amount, assets = price.amount_for(size), request.backend.config().assets
    _confirm(request, form, seller, price, amount)
    token = None if price.network == mock.NETWORK else assets.find(price.network, price.asset)
    return token.show(amount) if token else str(amount)


def _input(full: FullOffer, form: Form) -> tuple[str, list[Upload]]:
    if (schema := _schema(full)) is not None:
        return schema_form.read_input(schema, form)
    if not form.text("text").strip() and not form.files("files"):
        raise FieldError("text", "must be filled in")
    return form.text("text"), form.files("files")


async def submit(request: PageRequest, form: Form) -> str:
    backend, (seller, service) = request.backend, _seller_and_service(request)
    # The task id comes from the form's idempotency key, so a form that is sent twice pays once.
    task_id = blake3(form.required("key").encode()).hexdigest(16)
    key = seller, task_id
    full = await backend.catalog.full_offer(seller, service, afresh=True)
    prompt, uploads = _input(full, form)
    size = len(prompt.encode()) + sum(upload.size for upload in uploads)
    cap = _agreed_cap(request, form, seller, full, size)
    attachments = await store_uploads(request, uploads)
    wanted = Brief(task_id, prompt, service=service)
    brief = await backend.requester.with_inputs(seller, wanted, attachments, None)
    order = None
    async with trio.open_nursery() as nursery:

        async def stop_waiting_once_stored() -> None:
            await trio.sleep(ACCEPT_WAIT_SECS)
            while backend.requester.orders.find(key) is None:  # noqa: ASYNC110
                await trio.sleep(ACCEPT_WAIT_SECS)
            nursery.cancel_scope.cancel()

        nursery.start_soon(stop_waiting_once_stored)
        order = await backend.requester.buy(seller, brief, wait=False, max_price=cap)
        nursery.cancel_scope.cancel()
    if order and order.phase is OrderPhase.REFUSED and order.refusal and not order.driven:
        why = order.refusal.message.removeprefix(reasons.INVALID_INPUT).lstrip(": ")
        raise Refused(order.refusal.reason, f"nothing was bought or paid: {why}")
    return request.url(f"/purchases/{purchase_id(key)}", output=1)
