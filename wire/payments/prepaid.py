"""The RPC service `tally.prepaid`, and the signed documents of a prepaid balance.

A requester fills its balance at a provider with a *top-up*, which is an ordinary paid task. It then
pays for each task with a *voucher*. A *withdrawal* is a task that a voucher pays for, and whose
refund goes to the requester's wallet. The two nodes compare their accounts by *statements*.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tallynode.wire.a2a.documents import Bounds, Brief, Offer
from tallynode.wire.errors import Malformed
from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import U64, Hex32
from tallynode.wire.payments.signing import digest, sign_envelope, verify_envelope
from tallynode.wire.payments.units import MAX_AMOUNT, Amount
from tallynode.wire.payments.x402 import Network

SERVICE = "tally.prepaid"

# These two services are built in, and `describe` never lists them.
TOP_UP = "tally.prepaid.top_up"
WITHDRAWAL = "tally.prepaid.withdrawal"
BUILT_IN_SERVICES = (TOP_UP, WITHDRAWAL)
Transfer = Literal["top_up", "withdrawal"]
TRANSFERS: dict[str | None, Transfer] = {TOP_UP: "top_up", WITHDRAWAL: "withdrawal"}

# A receipt or a refund note names this as its transaction if only a balance has changed.
TRANSACTION = "prepaid"
# A reply with this status holds a `VoucherRefusal`.
STATUS_VOUCHER_REFUSED = 0x8100

MAX_ASSET_LENGTH = 128
MAX_PROMPT_BYTES = 256  # The prompt of a top-up is a network and an asset.
_WEEK_SECS = 7 * 86_400
TOP_UP_PREFIX = "prepaid-top-up-"  # The task id of each top-up begins with this prefix.
_RETURN_PREFIX = "prepaid-return-"

# Both nodes know this offer, so a withdrawal needs no call to ask for one.
WITHDRAWAL_OFFER = Offer(
    service_id=WITHDRAWAL,
    revision="1",
    bounds=Bounds(0, 0, 0, 0, 0),
    reservation_ttl_secs=_WEEK_SECS,
    reservation_retention_secs=_WEEK_SECS,
    retention_secs=_WEEK_SECS,
)

_Asset = Annotated[str, Meta(min_length=1, max_length=MAX_ASSET_LENGTH)]
_Balance = Annotated[str, Meta(pattern=r"\A(0|-?[1-9][0-9]{0,49})\Z")]


class Voucher(Struct, frozen=True):
    """A requester's signed permission to debit one amount for one task.

    The commitment covers the offer, the task id and the input, so the voucher pays for nothing
    else. A provider changes its `epoch` when it is restored from a backup, because the provider
    then cannot know which of the earlier vouchers it has taken.
    """

    object: Literal["tally.prepaid.voucher@1"]
    payer: Hex32
    provider: Hex32
    commitment: Hex32
    network: Network
    asset: _Asset
    amount: Amount
    epoch: U64
    nonce: Annotated[str, Meta(max_length=64)]


class Statement(Struct, frozen=True):
    """One node's signed figure for an account. The `signer` is the `payer` or the `provider`."""

    object: Literal["tally.prepaid.statement@1"]
    signer: Hex32
    payer: Hex32
    provider: Hex32
    network: Network
    asset: _Asset
    balance: _Balance
    issued_at_ns: U64


class _Request(Struct, frozen=True, tag_field="ask"):
    pass


class TopUpRequest(_Request, frozen=True, tag="offer"):
    """Asks for the offer of a top-up. The reply is an `Offer`."""

    brief: Brief


class VoucherCall(_Request, frozen=True, tag="debit"):
    """Pays for a task and starts the task. The reply is the receipt, or a `VoucherRefusal`.

    With `revoke`, the provider only refuses the voucher, unless it has taken the voucher already.
    """

    brief: Brief
    voucher: bytes
    revoke: bool = False


class Comparison(_Request, frozen=True, tag="compare"):
    """Gives the requester's statement, and asks for an `AccountReply`.

    `disputes` is the provider's figure from an earlier reply, if the requester has found that
    figure wrong. `receipt` is that of the last top-up, which shows that the account exists.
    """

    statement: str
    disputes: _Balance | None = None
    receipt: str | None = None


ANY_REQUEST: Any = TopUpRequest | VoucherCall | Comparison


class VoucherRefusal(Struct, frozen=True):
    """The provider has not debited this voucher, and never will.

    The one exception is the reason `restored`: the provider may have taken an earlier copy of the
    voucher, in the time that its backup does not cover.
    """

    reason: Literal["rejected", "busy", "changed", "balance", "restored"]
    message: str


class AccountTerms(Struct, frozen=True):
    """What a requester must know before it tops up or signs a voucher."""

    pay_to: str | None  # The balance pays only prices with this payee. None means no price.
    epoch: U64
    is_held: bool  # The account comes from a backup, and waits for the provider's operator.


class AccountReply(Struct, frozen=True):
    """The provider's statement. Unless `is_complete`, the requester still lacks a refund note."""

    statement: str
    is_complete: bool
    terms: AccountTerms


def top_up_brief(task_id: str, network: str, asset: str, amount: int) -> Brief:
    return Brief(task_id, f"{network} {asset}", service=TOP_UP, revision=str(amount))


def top_up_asset(brief: Brief) -> tuple[str, str]:
    """Return the network and the asset that the brief of a top-up names."""
    network, _, asset = brief.prompt.partition(" ")
    return network, asset


def withdrawal_brief(task_id: str) -> Brief:
    return Brief(task_id, "", service=WITHDRAWAL, revision=WITHDRAWAL_OFFER.revision)


def return_task_id(quote_id: str) -> str:
    """Return the task id of a withdrawal that the provider has made without being asked."""
    return _RETURN_PREFIX + quote_id[:32]


def voucher_id(signed: bytes) -> str:
    """Return the id that stands in the place of a quote id, in receipts and refund notes."""
    return digest(b"tally.prepaid.voucher@1.id", signed)


def write_voucher(voucher: Voucher, payer: Identity) -> bytes:
    return sign_envelope(voucher, payer)


def read_voucher(signed: bytes) -> Voucher:
    voucher = verify_envelope(signed, Voucher, "payer")
    if not 0 < int(voucher.amount) <= MAX_AMOUNT:
        raise Malformed("a voucher's amount must be from 1 to 2^128 - 1")
    return voucher


def write_statement(
    signer: Identity,
    *,
    payer: bytes,
    provider: bytes,
    network: str,
    asset: str,
    balance: int,
    now_ns: int,
) -> str:
    statement = Statement(
        object="tally.prepaid.statement@1",
        signer=signer.entity_id.hex(),
        payer=payer.hex(),
        provider=provider.hex(),
        network=network,
        asset=asset,
        balance=str(balance),
        issued_at_ns=now_ns,
    )
    return sign_envelope(statement, signer).decode()


def read_statement(text: str) -> Statement:
    return verify_envelope(text.encode(), Statement, "signer")
