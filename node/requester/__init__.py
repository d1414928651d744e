"""Buying tasks from other nodes. Start with `requester.py`, which lists the parts."""
