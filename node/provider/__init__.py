"""Selling tasks. Start with `provider.py`, which builds the parts, and then read `lifecycle.py`."""
