"""Takes or refuses a voucher. The debit, its receipt and the task's claim are one commit.

A requester that sees its voucher refused counts the money as its own again, so a refusal must be
final. The danger is an earlier copy of the same call that is still on its way, or still waits for
a preflight. Such a copy can reach only this process, and only until the call's deadline, so the
refused vouchers are remembered in memory for that long.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial

import trio

from tallynode.journal import meta
from tallynode.journal import prepaid as accounts
from tallynode.journal.admissions import Admission, Key, Payment
from tallynode.journal.database import Db
from tallynode.journal.prepaid import Account, AccountKey
from tallynode.journal.values import Money
from tallynode.node.access.guard import Denied, owned
from tallynode.node.access.rules import NOT_OWNER, Caller
from tallynode.node.mesh.rpc.dispatch import MAX_HANDLER_SECS
from tallynode.node.provider.admission import AdmissionControl
from tallynode.node.provider.catalog import Catalog
from tallynode.node.provider.prepaid import withdrawals
from tallynode.node.provider.store import AdmissionStore, Transaction
from tallynode.node.provider.transfers import paid_by_voucher
from tallynode.wire.a2a import reasons
from tallynode.wire.a2a.documents import Brief, Busy, PrepareReply, Rejected
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity, node_id_of
from tallynode.wire.msgpack_codec import dump
from tallynode.wire.payments import prepaid
from tallynode.wire.payments.prepaid import Voucher, VoucherCall, VoucherRefusal
from tallynode.wire.rpc.frames import BACKPRESSURE, OK, Response

MAX_REFUSED = 100_000
REFUSED_SECS = 2 * MAX_HANDLER_SECS

_BUSY = VoucherRefusal("busy", "the provider is busy: it has no free slot for this service")
_REVOKED = VoucherRefusal("changed", "this voucher was refused or revoked earlier")
_CHANGED = VoucherRefusal("changed", "the offer has changed since the voucher was signed")
_TAKEN = VoucherRefusal("changed", "the provider has another payment for this task id")
_RESTORED = VoucherRefusal("restored", "the provider was restored from a backup")
_HELD = VoucherRefusal("balance", "the balance comes from a backup, and waits for its operator")
_NOT_PREPAID = VoucherRefusal("balance", "this price cannot be paid from a balance")


class _Refusing(Exception):
    """Undoes the transaction that was about to take a voucher."""

    def __init__(self, refusal: VoucherRefusal) -> None:
        self.refusal = refusal


def epoch_of(db: Db) -> int:
    restored_at = meta.get(db, meta.RESTORED_AT)
    return restored_at if isinstance(restored_at, int) else 0


def is_callers_key(caller: Caller, payer: str, account: Account | None = None) -> bool:
    """Whether the key that signed a document is the caller's, and is the one of the account."""
    entity = bytes.fromhex(payer)
    others = caller.entity, account.details.entity if account else None
    return node_id_of(entity) == caller.node_id and all(key in (None, entity) for key in others)


def _receipt_in(admission: Admission | None, voucher_id: str) -> str | None:
    payment = admission.payment if admission else None
    return payment.billing_event if payment and payment.quote_id == voucher_id else None


def _refusal_of(reply: PrepareReply) -> VoucherRefusal:
    if isinstance(reply, Rejected):
        return VoucherRefusal("rejected", reasons.shorten(reply.reason))
    return _BUSY if isinstance(reply, Busy) else _TAKEN


class Vouchers:
    """Answers each `VoucherCall`. A repeated call gets the first call's receipt again."""

    def __init__(
        self,
        identity: Identity,
        store: AdmissionStore,
        catalog: Catalog,
        admission_control: AdmissionControl,
        random: Callable[[int], bytes],
        counters: Counter[str],
    ) -> None:
        self._identity = identity
        self._store = store
        self._catalog = catalog
        self._admission_control = admission_control
        self._random = random
        self._counters = counters
        self._refused: OrderedDict[str, float] = OrderedDict()  # When to forget each voucher id.

    async def answer(self, caller: Caller, call: VoucherCall) -> Response:
        """Raises Denied, Malformed or JournalUnavailable."""
        voucher, brief = prepaid.read_voucher(call.voucher), call.brief
        if voucher.provider != self._identity.entity_id.hex():
            raise Malformed("the voucher is for another provider")
        if not is_callers_key(caller, voucher.payer):
            raise Denied(NOT_OWNER)
        key, voucher_id = (caller.owner, brief.task_id), prepaid.voucher_id(call.voucher)
        outcome: str | VoucherRefusal = _REVOKED
        try:
            if not call.revoke:
                outcome = await self._take(caller, brief, voucher, call.voucher, voucher_id)
        except _Refusing as refusing:
            outcome = refusing.refusal
        if isinstance(outcome, str):
            return Response(OK, outcome.encode())
        return await self._store.change(
            partial(self._refuse, caller, key, voucher, voucher_id, outcome)
        )

    async def _take(
        self, caller: Caller, brief: Brief, voucher: Voucher, signed: bytes, voucher_id: str
    ) -> str | VoucherRefusal:
        """Return the receipt, or why this call has not taken the voucher. Raises _Refusing."""
        price = Money(voucher.network, voucher.asset, voucher.amount)
        debits: list[Payment] = []

        def debit(transaction: Transaction, admission: Admission) -> Payment:
            self._require_funds(transaction.db, caller, voucher, voucher_id)
            if admission.commitment != voucher.commitment:
                raise _Refusing(_CHANGED)
            is_withdrawal = admission.service == prepaid.WITHDRAWAL
            if not (is_withdrawal or self._catalog.takes_prepaid(admission, price)):
                raise _Refusing(_NOT_PREPAID)
            payment = paid_by_voucher(
                self._identity,
                admission,
                payer=bytes.fromhex(voucher.payer),
                price=price,
                voucher_id=voucher_id,
                voucher=signed,
                now=transaction.now,
            )
            debits.append(payment)
            return payment

        def withdraw(transaction: Transaction) -> None:
            if transaction.find((caller.owner, brief.task_id)) is not None:
                raise _Refusing(_TAKEN)
            admission_id, now = self._random(16).hex(), transaction.now
            admission = withdrawals.reserve(caller.node_id, brief, price, admission_id, now)
            account = accounts.get(transaction.db, _account_key(caller, voucher))
            withdrawals.start(transaction, admission, account, debit(transaction, admission))

        if brief.service != prepaid.WITHDRAWAL:
            reply = await self._admission_control.start_prepaid(caller, brief, debit)
            if isinstance(reply, Rejected) and isinstance(self._catalog.resolve(brief), str):
                return _CHANGED  # The requester remembers an offer that has been replaced.
            if reply is not None:
                return _refusal_of(reply)
        elif reason := reasons.invalid_brief(brief):
            return VoucherRefusal("rejected", reason)
        else:
            await self._store.change(withdraw)
        return debits[0].billing_event or ""

    def _require_funds(self, db: Db, caller: Caller, voucher: Voucher, voucher_id: str) -> None:
        account = accounts.get(db, _account_key(caller, voucher))
        if voucher_id in self._refused or voucher.epoch != epoch_of(db):
            raise _Refusing(_REVOKED)
        if account.details.restored_at is not None:
            raise _Refusing(_HELD)
        balance = account.balance if is_callers_key(caller, voucher.payer, account) else 0
        if balance < int(voucher.amount):
            why = f"the provider has a balance of {balance}, which does not cover {voucher.amount}"
            raise _Refusing(VoucherRefusal("balance", why))

    def _refuse(
        self,
        caller: Caller,
        key: Key,
        voucher: Voucher,
        voucher_id: str,
        refusal: VoucherRefusal,
        transaction: Transaction,
    ) -> Response:
        """Make a refusal final, unless another copy of the call has taken the voucher.

        This runs in a transaction, although it writes nothing, so that it is in order with every
        transaction that could take the voucher.
        """
        if (receipt := _receipt_in(owned(caller, transaction.find(key)), voucher_id)) is not None:
            return Response(OK, receipt.encode())
        if voucher.epoch != epoch_of(transaction.db):
            refusal = _RESTORED
        # A voucher without an account can never be taken, so strangers use up no memory.
        elif accounts.get(transaction.db, _account_key(caller, voucher)).version:
            now = trio.current_time()
            while next(iter(self._refused.values()), math.inf) <= now:
                self._refused.popitem(last=False)
            if len(self._refused) >= MAX_REFUSED:
                return Response(BACKPRESSURE, b"too many vouchers were refused lately; try again")
            self._refused.setdefault(voucher_id, now + REFUSED_SECS)
        self._counters["refused_busy" if refusal.reason == "busy" else "refused_voucher"] += 1
        return Response(prepaid.STATUS_VOUCHER_REFUSED, dump(refusal))


def _account_key(caller: Caller, voucher: Voucher) -> AccountKey:
    return AccountKey("provider", caller.node_id, voucher.network, voucher.asset)
