"""Funding a market profile, as a paid task: the revision is the amount, the prompt the profile."""

import re

from msgspec import Struct

from tallynode.wire.a2a.documents import Brief
from tallynode.wire.payments.units import MAX_AMOUNT

SERVICE_ID = "tally.market.funding"  # This service is built in, and `describe` never lists it.
# This RPC service takes a `FundingRequest`, and answers with an A2A offer.
OFFER_SERVICE = "tally.market.funding_offer"
BAD_AMOUNT = "the amount must be from 1 to 2^128 - 1"


class FundingRequest(Struct, frozen=True):
    """An amount with which a profile is to be funded."""

    profile: str
    amount: str


def brief(task_id: str, wanted: FundingRequest) -> Brief:
    return Brief(task_id, wanted.profile, service=SERVICE_ID, revision=wanted.amount)


def amount_in(revision: str) -> int | None:
    """Return the amount that the revision of a funding task names, or None if it names none."""
    is_valid = re.fullmatch("[1-9][0-9]{0,38}", revision) and int(revision) <= MAX_AMOUNT
    return int(revision) if is_valid else None
