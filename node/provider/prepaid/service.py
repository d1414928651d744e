"""The RPC service `tally.prepaid`. It answers two of its requests, and passes vouchers on."""

import logging
from collections import Counter

from tallynode.journal import prepaid as accounts
from tallynode.journal.errors import JournalUnavailable
from tallynode.journal.prepaid import Account, AccountKey
from tallynode.node.access.guard import Access, Denied
from tallynode.node.access.rules import NOT_OWNER, STRICT, Caller
from tallynode.node.mesh.rpc.dispatch import Request
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.prepaid.vouchers import Vouchers, epoch_of, is_callers_key
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.wire.a2a.bodies import STATUS_BAD_REQUEST, STATUS_REFUSED
from tallynode.wire.a2a.documents import Brief, capability
from tallynode.wire.a2a.reasons import shorten
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments import prepaid
from tallynode.wire.payments.billing import read_billing
from tallynode.wire.payments.prepaid import AccountReply, AccountTerms, Comparison, Statement
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response

log = logging.getLogger(__name__)


class PrepaidService:
    """Answers `tally.prepaid`, for callers that have proved their identity."""

    def __init__(
        self,
        identity: Identity,
        store: AdmissionStore,
        catalog: Catalog,
        vouchers: Vouchers,
        access: Access,
        counters: Counter[str],
    ) -> None:
        self._identity = identity
        self._store = store
        self._catalog = catalog
        self._vouchers = vouchers
        self._access = access
        self._counters = counters

    async def handle(self, request: Request) -> Response:
        """Raises Denied."""
        if not (caller := self._access.checked_caller(request)).is_proved:
            raise Denied(STRICT)
        try:
            asked = load(request.body, prepaid.ANY_REQUEST)
            if isinstance(asked, prepaid.VoucherCall):
                return await self._vouchers.answer(caller, asked)
            if isinstance(asked, prepaid.TopUpRequest):
                return self._offer(asked.brief)
            return Response(OK, dump(await self._compare(caller, asked)))
        except Malformed as error:
            self._counters["refused_malformed"] += 1
            return Response(STATUS_BAD_REQUEST, shorten(str(error)).encode())
        except JournalUnavailable:
            return Response(BACKPRESSURE, b"the journal is unavailable; try again")

    def _offer(self, brief: Brief) -> Response:
        if isinstance(terms := self._catalog.top_up_terms(brief), str):
            return Response(STATUS_REFUSED, shorten(terms).encode())
        return Response(OK, dump(terms.offer))

    async def _compare(self, caller: Caller, asked: Comparison) -> AccountReply:
        theirs = prepaid.read_statement(asked.statement)
        key = AccountKey("provider", caller.node_id, theirs.network, theirs.asset)
        if (theirs.signer, theirs.provider) != (theirs.payer, self._identity.entity_id.hex()):
            raise Malformed("the statement is not a requester's statement to this provider")

        def compare(transaction: Transaction) -> AccountReply:
            account = accounts.get(transaction.db, key)
            if not is_callers_key(caller, theirs.payer, account):
                raise Denied(NOT_OWNER)
            ours = prepaid.write_statement(
                self._identity,
                payer=bytes.fromhex(theirs.payer),
                provider=self._identity.entity_id,
                network=key.network,
                asset=key.asset,
                balance=account.balance,
                now_ns=transaction.now,
            )
            is_complete = not account.figures.undecided
            # Only the requester knows whether an entry of its own was in flight. So a difference
            # counts only when the requester comes back to dispute a figure that still stands.
            is_conclusive = is_complete and str(account.balance) in (theirs.balance, asked.disputes)
            if is_conclusive and self._has_topped_up(account, theirs, asked.receipt):
                new = account.compared(ours, asked.statement, int(theirs.balance), transaction.now)
                if new is not account:
                    accounts.save(transaction.db, new)
                if new.is_disputed and not account.is_disputed:
                    transaction.call_after_commit(lambda: _log_dispute(key))
            terms = AccountTerms(
                pay_to=self._catalog.prepaid_payee(key.network, key.asset),
                epoch=epoch_of(transaction.db),
                is_held=account.details.restored_at is not None,
            )
            return AccountReply(ours, is_complete, terms)

        return await self._store.change(compare)

    def _has_topped_up(self, account: Account, theirs: Statement, receipt: str | None) -> bool:
        """Keep strangers out of the unresolved queue. A backup may be older than the account."""
        if account.version or account.details.evidence:
            return True
        try:
            bill = read_billing(receipt or "")
        except Malformed:
            return False
        top_up = capability(self._identity.node_id, prepaid.TOP_UP)
        parties = bill.payee, bill.payer, bill.capability
        is_same_asset = (bill.network, bill.asset.lower()) == (theirs.network, theirs.asset.lower())
        return is_same_asset and parties == (theirs.provider, theirs.payer, top_up)


def _log_dispute(key: AccountKey) -> None:
    log.warning("node %d disagrees about its prepaid balance; see `unresolved`", key.peer)
