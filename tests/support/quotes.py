"""Signing a quote with any fields, as a provider does."""

from tallynode.wire.payments.quote import new_quote
from tallynode.wire.payments.signing import sign_envelope


def write_quote(provider, **fields):
    return sign_envelope(new_quote(provider.entity_id, **fields), provider)
