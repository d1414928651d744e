"""The client of an x402 facilitator. Its URL and its token never appear in an error message."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from attrs import frozen

from tallynode.config.model import FacilitatorSettings
from tallynode.node.chain.http import HttpReply, NoReply
from tallynode.node.settlement.settler import Stuck, Undecided
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import facilitator as wire
from tallynode.wire.payments.facilitator import Settlement, Supported, Verified

T = TypeVar("T")

SUPPORTED_SECS = 5.0
VERIFY_SECS = 10.0
SETTLE_SECS = 30.0
LONGEST_RETRY_AFTER_SECS = 300

_CODE = re.compile(r"[A-Za-z0-9_.:-]{1,100}")


class Web(Protocol):
    """Makes HTTP requests. A simulation passes a stand-in."""

    async def __call__(
        self,
        method: str,
        url: str,
        *,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = ...,
    ) -> HttpReply:
        """Make one request. Raises NoReply."""


async def no_web(method: str, url: str, **request: object) -> HttpReply:
    raise NoReply("this node has no HTTP client", sent=False)


class Unauthorized(Undecided):
    """The facilitator does not accept this node's credentials."""


def _safe_reason(code: str | None) -> str:
    """Pass on only a plain error code, because free text may quote the payload, which is secret."""
    return code if code and _CODE.fullmatch(code) else "no readable reason"


@frozen
class Facilitator:
    """One facilitator. A call raises Undecided unless the reply has the form that x402 defines."""

    settings: FacilitatorSettings
    web: Web
    counters: Counter[str]

    async def supported(self) -> Supported:
        return await self._call("supported", None, Supported, SUPPORTED_SECS)

    async def objection(self, payload: bytes, requirements: bytes) -> str | None:
        """Verify a payment, which moves no money. Return the reason if the payment is invalid."""
        body = wire.request(payload, requirements)
        verdict = await self._call(
            "verify", body, Verified, VERIFY_SECS, lambda reply: not reply.is_valid
        )
        if not verdict.is_valid and verdict.invalid_reason in wire.RETRYABLE_REASONS:
            raise self._error(f"could not verify: {verdict.invalid_reason}")
        return None if verdict.is_valid else _safe_reason(verdict.invalid_reason)

    async def settle(self, payload: bytes, requirements: bytes, network: str, amount: int) -> str:
        """Settle a payment of `amount` on `network`, and return the reported transaction."""
        body = wire.request(payload, requirements)
        reply = await self._call(
            "settle", body, Settlement, SETTLE_SECS, lambda reply: not reply.success
        )
        if not reply.success:
            raise Undecided(f"the facilitator did not settle: {_safe_reason(reply.error_reason)}")
        if reply.network != network or reply.amount not in (None, str(amount)):
            raise Undecided("the facilitator reports a transfer of another amount or network")
        if not wire.is_transaction(transaction := reply.transaction or ""):
            raise Undecided("the facilitator reports success with no readable transaction")
        return transaction

    async def _call(
        self,
        route: str,
        body: bytes | None,
        kind: type[T],
        timeout: float,
        is_refusal: Callable[[T], bool] = lambda reply: False,
    ) -> T:
        url, token = f"{self.settings.url}/{route}", self.settings.token
        headers = {"authorization": f"Bearer {token}"} if token else {}
        method = "GET" if body is None else "POST"
        try:
            reply = await self.web(method, url, body=body, headers=headers, timeout=timeout)
        except NoReply as error:
            raise self._error(f"did not answer /{route}: {error}") from None
        if reply.status in (401, 403):
            raise self._error(f"refuses our credentials ({reply.status})", Unauthorized)
        if reply.status in (200, 400, 402):  # Facilitators send refusals with any of these.
            try:
                answer = json_codec.decode(reply.body, kind)
            except Malformed:
                raise self._error(
                    f"gave an unreadable reply ({reply.status}) to /{route}"
                ) from None
            if reply.status == 200 or is_refusal(answer):
                return answer
        failure = self._error(f"answered {reply.status} to /{route}")
        if re.fullmatch("[0-9]{1,9}", reply.retry_after or ""):
            failure.wait_secs = min(int(reply.retry_after or 0), LONGEST_RETRY_AFTER_SECS)
        raise failure

    def _error(self, what: str, kind: type[Undecided] = Undecided) -> Undecided:
        self.counters["facilitator_faults"] += 1
        return kind(f"the facilitator {what}")


def require_facilitator(facilitator: Facilitator | None) -> Facilitator:
    if facilitator is None:
        raise Stuck("the config has no facilitator_url")
    return facilitator
