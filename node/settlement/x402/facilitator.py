"""Calls to the x402 facilitator. Neither its URL nor its token is ever in a message."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from attrs import frozen

from tallynode.config.model import FacilitatorSettings
from tallynode.node.chain.http import HttpReply, NoReply
from tallynode.node.settlement.settler import Undecided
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
    async def __call__(
        self,
        method: str,
        url: str,
        *,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = ...,
    ) -> HttpReply:
        """One HTTP request. Raises NoReply."""


async def no_web(method: str, url: str, **request: object) -> HttpReply:
    raise NoReply("this node has no way to reach it", sent=False)


class Unauthorized(Undecided):
    pass


def reason(code: str | None) -> str:
    """Only a plain code is passed on. Free text may quote the payload, which is a secret."""
    return code if code and _CODE.fullmatch(code) else "no readable reason"


@frozen
class Facilitator:
    """Each call raises Undecided unless it gets a reply of the specified form."""

    settings: FacilitatorSettings
    web: Web
    counters: Counter[str]

    async def supported(self) -> Supported:
        return await self._call("supported", None, Supported, SUPPORTED_SECS)

    async def objection(self, payload: bytes, requirements: bytes) -> str | None:
        """Why it would not settle this payment. Verifying moves nothing."""
        body = wire.request(payload, requirements)
        verdict = await self._call(
            "verify", body, Verified, VERIFY_SECS, lambda it: not it.is_valid
        )
        if not verdict.is_valid and verdict.invalid_reason in wire.RETRYABLE_REASONS:
            raise self._fault(f"could not verify: {verdict.invalid_reason}")
        return None if verdict.is_valid else reason(verdict.invalid_reason)

    async def settle(self, payload: bytes, requirements: bytes) -> Settlement:
        body = wire.request(payload, requirements)
        return await self._call("settle", body, Settlement, SETTLE_SECS, lambda it: not it.success)

    async def _call(
        self,
        route: str,
        body: bytes | None,
        kind: type[T],
        timeout: float,
        is_refusal: Callable[[T], bool] = lambda it: False,
    ) -> T:
        url, token = f"{self.settings.url}/{route}", self.settings.token
        headers = {"authorization": f"Bearer {token}"} if token else {}
        method = "GET" if body is None else "POST"
        try:
            reply = await self.web(method, url, body=body, headers=headers, timeout=timeout)
        except NoReply as error:
            raise self._fault(f"did not answer /{route}: {error}") from None
        if reply.status in (401, 403):
            raise self._fault(f"refuses our credentials ({reply.status})", Unauthorized)
        if reply.status in (200, 400, 402):  # A refusal in the specified form may come as either.
            try:
                answer = json_codec.decode(reply.body, kind)
            except Malformed:
                raise self._fault(
                    f"gave an unreadable reply ({reply.status}) to /{route}"
                ) from None
            if reply.status == 200 or is_refusal(answer):
                return answer
        fault = self._fault(f"answered {reply.status} to /{route}")
        if re.fullmatch("[0-9]{1,9}", reply.retry_after or ""):
            fault.wait_secs = min(int(reply.retry_after or 0), LONGEST_RETRY_AFTER_SECS)
        raise fault

    def _fault(self, what: str, kind: type[Undecided] = Undecided) -> Undecided:
        self.counters["facilitator_faults"] += 1
        return kind(f"the facilitator {what}")
