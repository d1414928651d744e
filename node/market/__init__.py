"""A market for work that a person must judge before it is paid for.

A client hires a provider, or posts a listing to which providers apply. When both agree, the price
is put on hold in the market's ledger. The provider is paid when the client accepts the work.

`market` builds and starts the parts. Every request is an operation from `operations`, which `store`
runs as one journal transaction. `rules` decides what may happen to a task, and `actions` stores the
result. `agents` lets one of this node's services work as a provider. `rpc` serves the operations to
peers, and calls the markets of peers.
"""
