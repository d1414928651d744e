"""The chain of hashes that binds a payment to one offer, one brief and one reservation.

Keys are hashed in the order written here, not sorted.
"""

from functools import lru_cache

from blake3 import blake3

from tallynode.wire.a2a.documents import Brief, Offer
from tallynode.wire.json_codec import encode


def _hash(preimage: dict[str, object]) -> str:
    return blake3(encode(preimage)).hexdigest()


@lru_cache(256)
def offer_hash(offer: Offer) -> str:
    return _hash(
        {
            "object": "net.a2a.offer@1",
            "service_id": offer.service_id,
            "revision": offer.revision,
            "pricing_terms": offer.pricing_terms,
            "bounds": offer.bounds,
            "reservation_ttl_secs": offer.reservation_ttl_secs,
            "reservation_retention_secs": offer.reservation_retention_secs,
            "retention_secs": offer.retention_secs,
        }
    )


def commitment(offer: Offer, brief: Brief) -> str:
    return _hash(
        {
            "object": "net.a2a.commitment@1",
            "offer_hash": offer_hash(offer),
            "service_id": offer.service_id,
            "revision": offer.revision,
            "task_id": brief.task_id,
            "prompt": brief.prompt,
            "context_refs": brief.context_refs,
            "tags": brief.tags,
        }
    )


def purchase_hash(admission_id: str, commitment: str) -> str:
    return _hash(
        {"object": "net.a2a.purchase@1", "admission_id": admission_id, "commitment": commitment}
    )
