"""Funding a market profile, as a paid task: the revision is the amount, the prompt the profile."""

from msgspec import Struct

from tallynode.wire.a2a.documents import Brief

SERVICE_ID = "tally.market.funding"  # This service is built in, and `describe` never lists it.
OFFER_SERVICE = (
    "tally.market.funding_offer"  # Takes a `FundingRequest`, and answers with an A2A offer.
)


class FundingRequest(Struct, frozen=True):
    """An amount with which a profile is to be funded."""

    profile: str
    amount: str


def brief(task_id: str, wanted: FundingRequest) -> Brief:
    return Brief(task_id, wanted.profile, service=SERVICE_ID, revision=wanted.amount)
