"""Direct paths through NATs.

Two tallynodes need no exchange: both ends of a relayed link dial each other's announced address,
and the first dial opens a NAT for the second. A Net node does not dial by itself, so with Net we
use Net's hole punching, whose messages `wire.transport.rendezvous` describes.

`reflex` finds this node's public address and its kind of NAT. `puncher` plays the requester and
the target, and `coordinator` introduces two neighbours to each other.
"""
