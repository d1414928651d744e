"""Buying from x402 servers on the web, as orders with the same lifecycle as those on the mesh.

`request` checks what is to be fetched, `replies` turns a server's replies into events, and `steps`
makes the requests. An origin takes the place of a provider, under an id that is a hash of the
origin, so the limit for one provider applies to each origin.
"""
