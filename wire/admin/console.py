"""The endpoints that sign in to the web console."""

from msgspec import Struct

from tallynode.wire.admin.endpoint import AdminRequest, Endpoint
from tallynode.wire.admin.market_requests import Name


class LoginRequest(AdminRequest):
    """`owner` is a node id or a local name. Without an owner, the link signs in the operator."""

    owner: Name | None = None


class LoginLink(Struct):
    """A link that signs in to the web console once."""

    url: str
    expires_at: int


LOGIN = Endpoint(
    "POST",
    "/v1/console/login",
    LoginRequest,
    LoginLink,
    "A one-time link that signs in to the web console.",
)
MARKET_LOGIN = Endpoint(
    "POST", "/v1/market/login", LoginRequest, LoginLink, "The same as /v1/console/login."
)
