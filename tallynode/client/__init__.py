"""Clients of a node's admin socket. The command line and the front ends use them."""
