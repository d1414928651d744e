"""The `join` command (`command.py`), and the changes that it makes to a node (`apply.py`)."""
