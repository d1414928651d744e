"""Net's organisations: credentials, revocation, signed calls and private announcements.

An organisation is an Ed25519 key, which is kept offline. Only what members of one organisation
exchange is here. Grants between organisations are not supported.
"""
