"""Routes for artifacts. Files pass in pieces, since the daemon may not be able to read them."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tallynode.journal import artifacts
from tallynode.journal.orders import Order
from tallynode.node.admin.http.routing import NoParams, Problem, Raw, Route
from tallynode.node.admin.params import Params, Text, order_key
from tallynode.node.artifacts.store import LOCAL, Content
from tallynode.node.daemon import Node
from tallynode.node.support.errors import Refused
from tallynode.wire.artifacts import (
    MAX_NAME_BYTES,
    Offset,
    Ref,
    UploadProgress,
    digest_of,
)

MAX_READ_BYTES = 4 << 20  # Of a reply that is a result, or holds one.


class Attached(Params):
    ref: Ref
    name: Annotated[str, Meta(max_length=MAX_NAME_BYTES)] = ""


class Named(Params):
    ref: Ref


class Claim(Named):
    size: Annotated[int, Meta(ge=0, le=2**62)]


class Upload(Named):
    offset: Offset
    data: bytes = b""  # The request's body.


class Range(Params, kw_only=True):
    offset: Offset = 0
    length: Annotated[int, Meta(ge=0, le=MAX_READ_BYTES)] | None = None


class ResultKey(Params):
    peer: Text
    task_id: Text


class ResultRange(Range, kw_only=True):
    peer: Text
    task_id: Text


class Fetched(Struct):
    task_id: str
    result_ref: str | None
    result: str | None  # If it is UTF-8, and not too long.
    result_bytes: int
    result_file: str | None  # In the daemon's store, if it came as an artifact.


class TransferView(Struct):
    peer: str
    task_id: str
    direction: Literal["send", "fetch"]
    done: int
    size: int


class Stock(Struct):
    files: int
    bytes: int
    max_bytes: int
    transfers: list[TransferView]


def _digest(ref: str) -> str:
    return ref.removeprefix("blob:")


async def read_range(content: Content, asked: Range) -> Raw:
    if asked.length is None and content.size - asked.offset > MAX_READ_BYTES:
        detail = f"it has {content.size} bytes; give `offset` and a `length` up to {MAX_READ_BYTES}"
        raise Problem(409, "too_large", detail)
    length = MAX_READ_BYTES if asked.length is None else asked.length
    return Raw(await content.read(asked.offset, length), "application/octet-stream")


async def fetched(node: Node, order: Order) -> Fetched:
    content, text = await node.requester.fetch_result(order, recheck=True), None
    if content.size <= MAX_READ_BYTES:
        try:
            text = (await content.read(0, content.size)).decode()
        except UnicodeDecodeError:
            text = None
    ref = order.state.result_ref if order.state else None
    file = None if content.path is None else str(content.path)
    return Fetched(order.key[1], ref, text, content.size, file)


async def result_fields(node: Node, order: Order) -> dict[str, Any]:
    """What a purchase's answer says of its result's content."""
    if order.state is None or order.state.state != "completed":
        return {}
    if digest_of(ref := order.state.result_ref or "") is None:
        return {"result": ref, "result_bytes": len(ref.encode())}
    try:
        it = await fetched(node, order)
    except Refused as error:
        return {"result_error": str(error)}
    return {"result": it.result, "result_bytes": it.result_bytes, "result_file": it.result_file}


def routes(node: Node) -> list[Route[Any, Any]]:
    store = node.artifact_store

    async def order(params: ResultKey | ResultRange) -> Order:
        key = order_key(node, params.peer, params.task_id)
        known = node.requester.orders.require(key)
        if known.state is not None and known.state.state == "completed":
            return known
        return await node.requester.status(key)

    async def stock(_: NoParams) -> Stock:
        used = node.journal.read(artifacts.usage)
        transfers = [
            TransferView(str(it.peer), it.task_id, it.direction, it.done, it.size)
            for it in node.requester.transfers
        ]
        return Stock(used.files, used.bytes, node.config.artifacts.max_bytes, transfers)

    async def begin(params: Claim) -> UploadProgress:
        return await store.begin(_digest(params.ref), params.size)

    async def piece(params: Upload) -> UploadProgress:
        return await store.write(LOCAL, _digest(params.ref), params.offset, params.data)

    async def seal(params: Named) -> UploadProgress:
        return await store.seal(LOCAL, _digest(params.ref))

    async def fetch(params: ResultKey) -> Fetched:
        return await fetched(node, await order(params))

    async def result(params: ResultRange) -> Raw:
        return await read_range(await node.requester.fetch_result(await order(params)), params)

    at = "/v1/artifacts"
    return [
        Route(
            "GET", at, "The store's use, and transfers under way.", NoParams, Stock, stock, stock
        ),
        Route(
            "POST", f"{at}/begin", "Claim room for a file to attach.", Claim, UploadProgress, begin
        ),
        Route("PUT", f"{at}/piece", "Write the body into it.", Upload, UploadProgress, piece),
        Route("POST", f"{at}/seal", "Verify and sync it.", Named, UploadProgress, seal),
        Route("POST", "/v1/orders/fetch", "Get an order's result.", ResultKey, Fetched, fetch),
        Route("GET", "/v1/orders/result", "An order's result as it is.", ResultRange, Raw, result),
    ]
