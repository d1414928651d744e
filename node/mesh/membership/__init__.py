"""Runs the membership rules of `wire.members`. docs/internals/membership.md explains the protocol.

`membership.Membership` is the interface for the rest of the daemon. `store` keeps the state on
disk, `exchange` passes the roster between members, and `sessions` applies the roster to the links.
"""
