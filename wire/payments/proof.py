"""The two headers with which a submit shows that its task is paid for."""

from typing import Self

from attrs import frozen

from tallynode.wire.identity import Identity, verify
from tallynode.wire.payments.signing import framed

QUOTE_HEADER = "net-payment-quote"
SIGNATURE_HEADER = "net-payment-quote-sig"


def _binding(quote_id: str, tool_id: str) -> bytes:
    return b"net.payments.invocation_binding@1" + framed(quote_id, tool_id)


@frozen
class Proof:
    """A proof of payment as it was sent. Either part may be missing, and neither is checked yet."""

    quote_id: str | None
    signature: bytes | None

    @classmethod
    def sign(cls, payer: Identity, quote_id: str, tool_id: str) -> Self:
        return cls(quote_id, payer.sign(_binding(quote_id, tool_id)))

    @classmethod
    def read(cls, headers: tuple[tuple[str, bytes], ...]) -> Self:
        first = dict(reversed(headers))
        try:
            quote_id = first[QUOTE_HEADER].decode()
        except (KeyError, UnicodeDecodeError):
            quote_id = None
        return cls(quote_id, first.get(SIGNATURE_HEADER))

    def headers(self) -> tuple[tuple[str, bytes], ...]:
        if self.quote_id is None or self.signature is None:
            return ()
        return (QUOTE_HEADER, self.quote_id.encode()), (SIGNATURE_HEADER, self.signature)

    def is_signed_by(self, payer: bytes, tool_id: str) -> bool:
        if self.quote_id is None or self.signature is None:
            return False
        return verify(payer, _binding(self.quote_id, tool_id), self.signature)
