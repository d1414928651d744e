"""The client of an x402 facilitator. Its URL and its token never appear in an error message."""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urljoin, urlsplit

import trio
from attrs import frozen

from tallynode.config.addresses import service_url
from tallynode.config.model import FacilitatorSettings
from tallynode.config.tokens import Asset
from tallynode.journal.values import SECOND
from tallynode.node.chain.http import HttpReply, NoReply, Web
from tallynode.node.settlement.settler import Stuck, Undecided
from tallynode.node.settlement.x402.tokens import sign_token
from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments import evm
from tallynode.wire.payments import facilitator as wire
from tallynode.wire.payments.facilitator import Failure, Settlement, Supported, Verified
from tallynode.wire.payments.x402 import Requirements

T = TypeVar("T")

SUPPORTED_SECS = 5.0
VERIFY_SECS = 10.0
SETTLE_SECS = 120  # PayAI takes up to 100 s before it answers that a settlement is pending.
MAX_REDIRECTS = 3
# A refusal that may be the facilitator's own fault is believed only after these pauses and retries.
_AMBIGUOUS_PAUSES_SECS = (1, 2)

_CODE = re.compile(r"[A-Za-z0-9_.:-]{1,100}")
_NOBODY = "0x" + "11" * 20  # An address for which no key is known.


class AccountFault(Undecided):
    """The facilitator refuses this node's credentials, or wants to be paid for its service."""


class SettlementPending(Undecided):
    """The facilitator is still settling. Repeating the same `/settle` gives the outcome."""

    transaction: str | None = None  # The transaction that the facilitator has broadcast.


class SettlementFailed(Undecided):
    """The facilitator says that it did not settle. That does not prove that no money moved."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the facilitator did not settle: {reason}")
        self.reason = reason


class _Refusal(Exception):
    """A reply with an error status is about the payment, and not about this node's account."""

    def __init__(self, failure: Failure) -> None:
        super().__init__()
        self.failure = failure


def _safe_reason(code: str | None) -> str:
    """Pass on only a plain error code, because free text may quote the payload, which is secret."""
    return code if code and _CODE.fullmatch(code) else "no readable reason"


@frozen
class Facilitator:
    """One facilitator. A call raises Undecided unless the reply has the form that x402 defines."""

    settings: FacilitatorSettings
    web: Web
    counters: Counter[str]
    now_ns: Callable[[], int]
    # This is told the route and the fault after an AccountFault, and the route and None after a
    # reply that shows the account to be in order.
    report_account: Callable[[str, str | None], None] = lambda route, fault: None

    async def supported(self) -> Supported:
        return await self._call("supported", None, Supported, SUPPORTED_SECS)

    async def objection(self, payload: bytes, requirements: bytes) -> str | None:
        """Verify a payment, which moves no money. Return the reason if the payment is invalid."""
        body = wire.request(payload, requirements)
        for pause in _AMBIGUOUS_PAUSES_SECS:
            reason = await self._verify(body)
            if reason is None or not reason.endswith(wire.AMBIGUOUS_REASONS):
                return reason
            await trio.sleep(pause)
        return await self._verify(body)

    async def settle(self, payload: bytes, requirements: bytes, network: str, amount: int) -> str:
        """Settle a payment of `amount` on `network`, and return the reported transaction."""
        body = wire.request(payload, requirements)
        try:
            reply = await self._call("settle", body, Settlement, SETTLE_SECS)
        except _Refusal as refusal:
            raise _unsettled(refusal.failure.reason, refusal.failure.transaction) from None
        if not reply.success:
            raise _unsettled(reply.error_reason, reply.transaction)
        if reply.network != network or reply.amount not in (None, str(amount)):
            raise Undecided("the facilitator reports a transfer of another amount or network")
        if not wire.is_transaction(transaction := reply.transaction or ""):
            raise Undecided("the facilitator reports success with no readable transaction")
        return transaction

    async def probe(self, route: str, asset: Asset, amount: int) -> None:
        """Send a payment that has no valid signature to `/verify` or `/settle`.

        Such a payment can move no money, but the reply shows whether the account is in order.
        """
        payee, now = "0x" + "22" * 20, self.now_ns() // SECOND
        terms = Requirements(
            evm.SCHEME, asset.network, str(amount), asset.asset, payee, 60, dict(asset.extra)
        )
        unsigned = evm.Authorization(_NOBODY, payee, amount, now - 60, now + 60, "0x" + "00" * 32)
        body = wire.request(evm.write_payload(terms, unsigned, bytes(65)), json_codec.encode(terms))
        with suppress(_Refusal):
            await self._call(route, body, Failure, VERIFY_SECS)

    async def _verify(self, body: bytes) -> str | None:
        try:
            verdict = await self._call("verify", body, Verified, VERIFY_SECS)
        except _Refusal as refusal:
            verdict = Verified(False, refusal.failure.reason)
        if verdict.is_valid:
            return None
        if (reason := _safe_reason(verdict.invalid_reason)).endswith(wire.TEMPORARY_REASONS):
            raise self._error(f"could not verify: {reason}")
        return reason

    async def _call(self, route: str, body: bytes | None, kind: type[T], timeout: float) -> T:
        """Return the body of a reply with the status 200. Raises Undecided or _Refusal."""
        reply = await self._request(route, body, timeout)
        if reply.status == 200:
            try:
                answer = json_codec.decode(reply.body, kind)
            except Malformed:
                raise self._error(f"gave an unreadable reply to /{route}") from None
            self.report_account(route, None)
            return answer
        try:
            failure = json_codec.decode(reply.body, Failure)
        except Malformed:
            failure = Failure()
        if body is not None and _is_about_payment(reply.status, failure):
            self.report_account(route, None)
            raise _Refusal(failure)
        answered = f"{reply.status} to /{route}"
        answered += f": {_safe_reason(failure.reason)}" if failure.reason else ""
        if reply.status in (401, 402, 403):
            what = "wants to be paid" if reply.status == 402 else "refuses our credentials"
            error = self._error(f"{what} ({answered})", AccountFault)
            self.report_account(route, str(error))
        else:
            error = self._error(f"answered {answered}")
        error.wait_secs = reply.wait_secs
        raise error

    async def _request(self, route: str, body: bytes | None, timeout: float) -> HttpReply:
        url, method = f"{self.settings.url}/{route}", "GET" if body is None else "POST"
        for _ in range(MAX_REDIRECTS + 1):
            token, auth = self.settings.token, self.settings.auth
            if auth is not None:
                token = sign_token(auth, method, url, self.now_ns() // SECOND)
            headers = {"authorization": f"Bearer {token}"} if token else {}
            try:
                reply = await self.web(method, url, body=body, headers=headers, timeout=timeout)
            except NoReply as error:
                raise self._error(f"did not answer /{route}: {error}") from None
            if reply.status not in (301, 302, 307, 308) or reply.location is None:
                return reply
            url = self._redirect_target(url, reply.location, has_token=token is not None)
        raise self._error(f"redirects /{route} more than {MAX_REDIRECTS} times")

    def _redirect_target(self, url: str, location: str, *, has_token: bool) -> str:
        """Return the URL to go on to. A token is sent only to the origin that the config names."""
        try:
            target = urljoin(url, location)
            old, new = urlsplit(url), urlsplit(target)
        except ValueError:
            raise self._error("redirects to something that is not a URL") from None
        with suppress(ValueError):
            is_same_origin = (new.scheme, new.netloc) == (old.scheme, old.netloc)
            if is_same_origin or (not has_token and new.scheme in ("https", old.scheme)):
                return service_url(target)
        path = new.path
        if base := urlsplit(self.settings.url).path:  # The configured path may hold a key.
            path = path.replace(base, "/...")
        shown = f"{new.scheme}://{new.netloc.rpartition('@')[2]}{path}"[:200]
        raise self._error(
            f"redirects to {shown!a}, which is not safe to follow; "
            "if you trust that address, change facilitator_url"
        )

    def _error(self, what: str, kind: type[Undecided] = Undecided) -> Undecided:
        self.counters["facilitator_faults"] += 1
        return kind(f"the facilitator {what}")


def _is_about_payment(status: int, failure: Failure) -> bool:
    """Whether a reply with an error status refuses the payment, or says that it is pending."""
    if (failure.reason or "").endswith(wire.FINAL_REASONS + wire.PENDING_REASONS):
        return True
    if status == 402:  # This is how some facilitators refuse a payment, and how others bill.
        x402_reason = failure.invalid_reason or failure.error_reason
        return x402_reason not in (None, wire.BILLING_REQUIRED)
    return status in (400, 409, 422) and failure.reason is not None


def _unsettled(code: str | None, transaction: str | None) -> Undecided:
    if not (reason := _safe_reason(code)).endswith(wire.PENDING_REASONS):
        return SettlementFailed(reason)
    pending = SettlementPending(f"the facilitator is still settling: {reason}")
    pending.transaction = transaction if wire.is_transaction(transaction or "") else None
    return pending


def require_facilitator(facilitator: Facilitator | None) -> Facilitator:
    if facilitator is None:
        raise Stuck("the config has no facilitator_url")
    return facilitator
