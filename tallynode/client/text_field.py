"""Sends plain text to a typed service as the value of the service's only required field."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tallynode.client import purchases
from tallynode.client.failure import Failure
from tallynode.wire import typed_input
from tallynode.wire.admin.orders import BuyReply

if TYPE_CHECKING:
    from tallynode.client.asynchronous import AsyncClient

# Plain text for a typed service is refused with one of these codes. The task id conflicts if an
# earlier call has bought the same text in the field.
_REFUSALS = ("invalid_input", "no_provider", "task_id_conflict")


def _is_plain_text(input: object) -> bool:
    """Return whether an input is text, and is not meant as the JSON object of a typed service."""
    return isinstance(input, str) and not input.lstrip().startswith("{")


class TextField:
    """What one `buy` or `map` has learned about the field in which its service takes text.

    The schema is asked for only after plain text was refused, so a purchase from a service that is
    not typed needs no further call.
    """

    def __init__(self, client: "AsyncClient", peer: str, service: str) -> None:
        self._client, self._peer, self._service = client, peer, service
        self._has_asked = False
        self._name: str | None = None

    def filled(self, input: str | Mapping[str, Any]) -> str | Mapping[str, Any]:
        """Return plain text inside the field if the field is known, and else the input itself."""
        return {self._name: input} if self._name is not None and _is_plain_text(input) else input

    async def was_needed(self, sent: object, outcome: BuyReply | Failure) -> bool:
        """Return whether the input `sent` was refused, and should be sent again in the field."""
        code = outcome.code if isinstance(outcome, Failure) else purchases.code_of(outcome)
        if code not in _REFUSALS or not _is_plain_text(sent):
            return False
        if not self._has_asked:
            self._name, self._has_asked = await self._ask_for_name(), True
        return self._name is not None

    async def _ask_for_name(self) -> str | None:
        try:
            offer = await purchases.offer_of(self._client, self._peer, self._service)
        except Failure:  # The purchase's own refusal is then reported.
            return None
        schema = offer and await purchases.input_schema_of(self._client, offer)
        match [field for field in typed_input.fields_of(schema or {}) if field.required]:
            case [field] if "string" in field.types and not field.is_file:
                return field.name
        return None
