"""The levels of certainty about who is at the other end of a session."""

from enum import IntEnum


class Trust(IntEnum):
    """How well a session's peer has proved its identity. A higher value is stronger."""

    # The handshake named a node id. Any holder of the mesh key can claim any node id.
    CLAIMED = 0
    # The peer also sent that node's signed announcement, which anyone can replay.
    ANNOUNCED = 1
    # The peer gave Net's identity proof. A holder of the mesh key who saw the handshake can still
    # compute the session's keys.
    PROVED = 2
    # The peer signed this handshake, and only the two ends have the session's keys.
    SEALED = 3
