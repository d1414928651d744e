"""Lists the operator's pages, and gives the data that the navigation shows on every page."""

from functools import partial

from tallynode.node.console.context import Download, Page, PageData, PageRequest
from tallynode.node.console.operator import browse, buy, details, lists, overview, unresolved
from tallynode.node.console.operator.acting import act


def layout_data(request: PageRequest) -> PageData:
    data: PageData = {"node_name": request.backend.config().name}
    if request.is_operator:
        gauges = request.backend.read_gauges()
        queues = gauges.unresolved_tasks, gauges.unresolved_orders, gauges.unresolved_payouts
        data["unresolved_count"] = sum(each.count for each in (*queues, gauges.unresolved_balances))
        data["approval_count"] = gauges.awaiting_approval
    return data


_page = partial(Page, for_operator=True)
_download = partial(Download, for_operator=True)

PAGES = (
    _page("/overview", "operator/overview.html", overview.read),
    _page("/sales", "operator/list.html", lists.sales, act),
    _page("/sales/{item_id}", "operator/entry.html", details.sale, act),
    _download("/sales/{item_id}/files/{file}", details.sale_file),
    _page("/purchases", "operator/list.html", lists.purchases, act),
    _page("/purchases/{item_id}", "operator/entry.html", details.purchase, act),
    _download("/purchases/{item_id}/files/{file}", details.purchase_file),
    _page("/unresolved", "operator/unresolved.html", unresolved.read, act),
    _page("/browse", "operator/browse.html", browse.read),
    _page("/browse/{node}/{service}", "operator/buy.html", buy.read, buy.submit, takes_files=True),
)
