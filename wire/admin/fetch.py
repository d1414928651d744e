"""Buying from an x402 server on the web. The purchase is an order like any other."""

from typing import Annotated, Literal

from msgspec import Meta

from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, Text
from tallynode.wire.admin.orders import BuyReply, MaxPrice

MAX_DATA_BYTES = 512 << 10

Method = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]


class FetchRequest(AdminRequest):
    """The HTTP request to pay for.

    `data` is the request's body. With `data`, the method is POST unless `method` is given, and the
    content type is JSON or plain text unless `content_type` is given. Without `wait`, the reply
    comes once the server has answered, even if that answer is 202.
    """

    url: str
    data: str | None = None
    method: Method | None = None
    content_type: Annotated[str, Meta(pattern=r"\A[!-~]([ -~]{0,254}[!-~])?\Z")] | None = None
    task_id: Text | None = None
    max_price: MaxPrice | None = None
    wait: bool = True


FETCH_URL = Endpoint(
    "POST", "/v1/fetch", FetchRequest, BuyReply, "Buy from an x402 server on the web."
)
