"""Finding out who sells a service, and at what price."""

from msgspec import Struct

from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, Text


class DescribeRequest(AdminRequest):
    """Names the peer whose services are wanted."""

    peer: Text


class FindRequest(AdminRequest):
    """Names the service whose providers are wanted."""

    service: Text


class OfferView(PriceView, kw_only=True):
    """One of a peer's services, with its first price. `other_prices` are the alternatives.

    The refund terms are null if the peer does not state them, as a Net node does not.
    """

    service_id: str
    revision: str
    description: str | None
    max_prompt_bytes: int
    max_in_flight: int
    other_prices: list[PriceView]
    refund_on_failure: bool | None = None
    refund_unresolved_after_secs: int | None = None


class OfferList(Struct):
    """The services that one peer sells."""

    items: list[OfferView]


class RecordView(Struct):
    """This node's own record with one provider of one service.

    `tasks` counts those that completed or failed. `mean_secs` is the time from the start of an
    order to its completion. `buy any` never tries a `denied` provider, and tries last one that is
    `passed_over`.
    """

    tasks: int
    failures: int
    refunds: int
    mean_secs: float | None
    passed_over: bool
    denied: bool


class ProviderView(PriceView, kw_only=True):
    """A node that announces the service, with the best of its prices.

    `revision` and `prices` are null if the node could not be asked for them. `peer_name` comes
    from [[peers]]. `name` is what the node calls itself, and proves nothing.
    """

    node_id: str
    name: str | None
    peer_name: str | None
    service_id: str
    revision: str | None
    prices: list[PriceView] | None
    dialable: bool
    record: RecordView


class ProviderList(Struct):
    """The providers of one service, cheapest first."""

    items: list[ProviderView]


DESCRIBE = Endpoint("GET", "/v1/describe", DescribeRequest, OfferList, "A peer's services.")
FIND = Endpoint(
    "GET",
    "/v1/find",
    FindRequest,
    ProviderList,
    "The providers of a service across the mesh, cheapest first.",
)
