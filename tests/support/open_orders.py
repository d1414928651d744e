"""Frees the slots that one test has taken at daemons which other tests use too."""

from contextlib import closing, suppress

from tallynode.client.failure import Failure
from tests.support.admin_client import UntypedClient
from tests.support.daemon import eventually

# An order in one of these phases holds a slot or waits for one. Those that wait come first, so that
# none of them takes a slot that is freed here.
_OPEN_PHASES = ("waiting", "prepared", "paying", "paid", "submitting", "submitted")


def cancel_open_orders(buyer, seller):
    """Cancel the buyer's open orders, and wait until the seller runs no task."""
    with (
        closing(UntypedClient(buyer.directory / "admin.sock")) as buying,
        closing(UntypedClient(seller.directory / "admin.sock")) as selling,
    ):

        def cancel_all():
            for phase in _OPEN_PHASES:
                for order in buying.get("/v1/orders", state=phase)["items"]:
                    with suppress(Failure):  # The order may have ended since it was listed.
                        key = {"peer": order["peer"], "task_id": order["task_id"]}
                        buying.post("/v1/orders/cancel", **key)
            return not selling.get("/v1/tasks", state="running")["items"]

        eventually(cancel_all)
