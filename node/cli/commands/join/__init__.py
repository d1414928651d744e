"""The `join` command.

`command` parses and reports, `apply` changes the node's files, and `redeem` exchanges a single-use
invitation for the mesh key.
"""
