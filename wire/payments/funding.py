"""Funding a market profile: a prepaid task whose revision is the amount, and prompt the profile."""

from attrs import frozen

from tallynode.wire.a2a.documents import Brief

SERVICE_ID = "tally.market.funding"  # Built in, and never described.
OFFER_SERVICE = (
    "tally.market.funding_offer"  # Takes a `FundingRequest`, and answers with an A2A offer.
)


@frozen
class FundingRequest:
    profile: str
    amount: str


def brief(task_id: str, wanted: FundingRequest) -> Brief:
    return Brief(task_id, wanted.profile, service=SERVICE_ID, revision=wanted.amount)
