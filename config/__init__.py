"""Reads node.toml and the key files into frozen, validated values.

Start at `load.py`, which returns the `Config` of `model.py`. The top of `model.py` explains how to
add a key.
"""
