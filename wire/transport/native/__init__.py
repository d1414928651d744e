"""The native transport: reliable messages between tallynodes. Net peers never see its packets.

A message is cut into chunks that fit the path's packet size. As in QUIC, a packet number is never
used twice: lost data goes into new packets, perhaps of another size. Each message is delivered
once, and messages may be delivered in any order.
"""
