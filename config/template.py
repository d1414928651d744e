"""The node.toml that `init` writes."""

import json

DEFAULT_LISTEN = "127.0.0.1:7450"

_HEAD = """\
# A tallynode. Relative paths start at this file's directory.
# After a change, run `tallynode check`, then `tallynode reload`.

[node]
"""

_EXAMPLES = """\
# name = "acme-gpu"                   # shown to other nodes beside this node's id
# advertise = "seller.example:7450"   # the address that this node announces
# on_unresolved = ["./alert.sh"]      # runs when a payment needs your attention

## Metrics for Prometheus. Anyone who can reach the port can read them.
# [metrics]
# listen = "127.0.0.1:9750"

## A peer that this node dials. `tallynode id` on the peer prints its node id and its key.
## Both nodes must have the same mesh.psk. A tallynode that dials this node needs no
## entry. A Net node that dials this node needs an entry with only a name and a node id.
# [[peers]]
# name = "bob"
# node_id = "1234567890123456789"
# address = "127.0.0.1:7451"
# noise_public_key = "<64 hex digits>"

## A node needs this table in order to charge or to pay.
# [payments]
# settlement = "mock"                 # moves no value; "x402" is real money

## What this node may pay, in atomic units. Without an entry, the node pays nothing.
# [[spend]]
# network = "mock:net"
# asset = "musd"
# max_per_task = "5000"
# max_per_day = "1000000"             # per UTC day, counting payments in progress
# prepay = "50000"                    # keep this much on account at each tallynode in [[peers]]

## What this node sells. A command reads the prompt and prints the result.
# [[services]]
# id = "summarize"
# revision = "r1"
# price = { network = "mock:net", asset = "musd", amount = "2500" }   # or "free"
# command = ["./summarize.sh"]        # or worker = [...], one process for many tasks
# reservation_retention_secs = 604800 # a payment that is unused for this long is refunded
# description = "Summarizes a text"
# writable = []                       # what its tasks may change, besides $HOME and $TMPDIR
# max_in_flight = 64
# timeout_secs = 600

## A market for work that a client reviews. Without an asset, balances are valueless credits.
# [market]
# network = "mock:net"
# asset = "musd"
# review_secs = 259200                # accepts delivered work that is ignored for this long

## A market profile whose work one of the services does, at that service's price.
# [[market.agents]]
# profile = "summarizer"
# service = "summarize"
"""


def template(listen: str) -> str:
    """Return the text of a new node.toml.

    Every table but [node] is commented out, so that the user can append any table to the file.
    """
    return f"{_HEAD}listen = {json.dumps(listen, ensure_ascii=False)}\n{_EXAMPLES}"
