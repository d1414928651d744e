"""Finding out who sells a service, and at what price."""

from typing import Any

from msgspec import Struct

from tallynode.wire.admin.common import PriceView
from tallynode.wire.admin.endpoint import AdminRequest, Endpoint, Text
from tallynode.wire.payments.units import sized_amount


class DescribeRequest(AdminRequest):
    """Names the peer whose services are wanted, or only one of them.

    With a `service`, the peer may be `any`, which stands for the cheapest provider that answers.
    """

    peer: Text
    service: Text | None = None


class FindRequest(AdminRequest):
    """Names a `service` whose providers are wanted, or gives `words` to search for.

    Words that are a service's id find only that service. With neither field, everything is listed.
    """

    service: Text | None = None
    words: Text = ""


class RateView(PriceView, kw_only=True):
    """The price of a service.

    `per_kib` is added to `amount` for each started 1,024 bytes of prompt and attachments. A
    `metered` price is a ceiling, and the part that the task does not use is refunded.
    """

    per_kib: str | None = None
    metered: bool = False

    def amount_for(self, input_bytes: int) -> int:
        """Return the most that a task can cost, given the bytes of its prompt and attachments."""
        amount = int(self.amount) if self.amount and self.amount.isdigit() else 0
        return sized_amount(amount, int(self.per_kib or 0), input_bytes)


class OfferView(RateView, kw_only=True):
    """One of a peer's services, with its first price. `other_prices` are the alternatives.

    `max_prompt_bytes` is the limit of a prompt that travels inside a brief, which is the only kind
    that Net has. The fields from `refund_on_failure` on are null if the peer does not state them,
    as a Net node does not. `input_schema` is the JSON Schema of a `typed` service, and is null
    while the service's function is `loading`, or cannot start.
    """

    service_id: str
    revision: str
    description: str | None
    max_prompt_bytes: int
    max_in_flight: int
    other_prices: list[RateView]
    retention_secs: int | None = None
    refund_on_failure: bool | None = None
    refund_unresolved_after_secs: int | None = None
    max_long_prompt_bytes: int | None = None
    max_attachment_bytes: int | None = None
    max_output_bytes: int | None = None
    timeout_secs: int | None = None
    typed: bool | None = None
    loading: bool | None = None
    input_schema: dict[str, Any] | None = None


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


class ProviderView(RateView, kw_only=True):
    """A node that announces the service, with the best of its prices.

    `revision` and `prices` are null if the node could not be asked for them. `peer_name` comes
    from [[peers]]. `name` is what the node calls itself, and proves nothing.
    """

    node_id: str
    name: str | None
    peer_name: str | None
    service_id: str | None
    description: str | None = None
    revision: str | None
    prices: list[RateView] | None
    dialable: bool
    record: RecordView


class ProviderList(Struct):
    """The providers of each service that was found, cheapest first."""

    items: list[ProviderView]


DESCRIBE = Endpoint("GET", "/v1/describe", DescribeRequest, OfferList, "A peer's services.")
FIND = Endpoint(
    "GET",
    "/v1/find",
    FindRequest,
    ProviderList,
    "The services on the mesh and their providers, cheapest first.",
)
