"""Links to peers: handshakes, sessions, proofs of identity, and dialing."""
