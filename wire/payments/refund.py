"""The refund note: a provider's signed statement that it returned a payment. Net has no refunds.

The provider calls the requester's `tally.refund.note` until the requester has the note on disk.
"""

from typing import Literal

from msgspec import Struct

from tallynode.wire.identity import Identity
from tallynode.wire.json_codec import U64, Hex32
from tallynode.wire.msgpack_codec import dump, load
from tallynode.wire.payments.signing import sign_envelope, verify_envelope
from tallynode.wire.payments.units import Amount

SERVICE = "tally.refund.note"


class RefundNote(Struct, frozen=True):
    """A provider's signed statement that it has returned one payment, or the unused part of one.

    A remainder of 0 says that the refund or remainder which was due will not be sent.
    """

    object: Literal["tally.refund.note@1", "tally.remainder.note@1"]
    payee: Hex32  # The provider, which received the payment and signs this note.
    payer: Hex32
    quote_id: str
    billing_event_id: str | None
    network: str
    asset: str
    amount: Amount
    transaction: str
    refunded_at_ns: U64

    @property
    def remainder(self) -> str | None:
        """The amount, if the sale stands and only the unused part of its price is returned."""
        return self.amount if self.object == "tally.remainder.note@1" else None


class NoteDelivery(Struct, frozen=True):
    """The request of `tally.refund.note`: a signed note, and the task that it is about."""

    task_id: str
    note: str


def write_note(note: RefundNote, payee: Identity) -> str:
    return sign_envelope(note, payee).decode()


def read_note(text: str) -> RefundNote:
    return verify_envelope(text.encode(), RefundNote, "payee")


def write_delivery(delivery: NoteDelivery) -> bytes:
    return dump(delivery)


def read_delivery(body: bytes) -> NoteDelivery:
    return load(body, NoteDelivery)
