"""Fetches the `blob:` result of an order, and records in the order what became of that result."""

from contextlib import suppress

from tallynode.journal.orders import Order, Refusal
from tallynode.node.artifacts.download import Downloader
from tallynode.node.artifacts.store import Content
from tallynode.node.requester import events
from tallynode.node.requester.store import OrderStore
from tallynode.node.support.errors import Refused

_GONE = "no_result"  # Any other refusal may pass, such as a full disk or a silent provider.


async def fetch(
    orders: OrderStore, downloader: Downloader, order: Order, *, recheck: bool = False
) -> Content:
    """Return the result of a completed order, and download it if necessary. Raises Refused."""
    must_record = order.download in ("due", "gone") and not order.restored
    try:
        content = await downloader.fetch(order, recheck=recheck)
    except Refused as error:
        if must_record:
            refusal = Refusal(error.code, str(error), retryable=error.code != _GONE)
            await orders.apply(order.key, events.DownloadFailed(refusal))
        raise
    if must_record:
        await orders.apply(order.key, events.Downloaded(is_text=content.path is None))
    if order.download != "kept" and content.path is not None:
        await downloader.acknowledge(order)
    return content


async def download(orders: OrderStore, downloader: Downloader, order: Order) -> Order:
    """Take the driver's step for a result that is due. Return the order after that step."""
    with suppress(Refused):  # The order records the cause.
        await fetch(orders, downloader, order)
    return orders.require(order.key)
