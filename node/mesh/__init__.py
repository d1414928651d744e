"""The mesh: encrypted links to peers over UDP, gossip about other nodes, and RPC calls.

`mesh.Mesh` is the interface for the rest of the daemon. A datagram comes in through `udp` and
`receive`, which passes the contents to `link` (handshakes and identity), `gossip` (announcements
and routes), `rpc` (calls), `nat` (hole punching), `relay` (packets for other nodes) or `membership`
(requests to join).
"""
