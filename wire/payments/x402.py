"""The x402 documents inside Net's envelopes. Their bytes are passed on, never re-encoded."""

from functools import lru_cache
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tallynode.wire import json_codec
from tallynode.wire.errors import Malformed
from tallynode.wire.payments.units import MAX_AMOUNT, Amount

Network = Annotated[str, Meta(pattern=r"\A[-a-z0-9]{3,8}:[-_a-zA-Z0-9]{1,32}\Z")]
_Text = Annotated[str, Meta(min_length=1)]


class Requirements(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """One price: how much of which asset is to be paid to whom."""

    scheme: _Text
    network: Network
    amount: Amount
    asset: _Text
    pay_to: _Text
    max_timeout_seconds: Annotated[int, Meta(gt=0)]
    extra: Any = None

    def __post_init__(self) -> None:
        if int(self.amount) > MAX_AMOUNT:
            raise ValueError("`amount` does not fit 128 bits")


class Payload(Struct, frozen=True, rename="camel"):
    """A signed payment, with the requirements that it accepts."""

    x402_version: Literal[2]
    accepted: Requirements
    payload: dict[str, Any]


@lru_cache(256)
def read_requirements(data: bytes) -> Requirements:
    members = json_codec.decode(data, dict[str, Any])
    if "maxAmountRequired" in members:  # This is x402 version 1's name, which Net still accepts.
        if "amount" in members:
            raise Malformed("requirements have both `amount` and `maxAmountRequired`")
        members["amount"] = members["maxAmountRequired"]
    return json_codec.convert(members, Requirements)
