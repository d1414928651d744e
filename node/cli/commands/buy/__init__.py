"""The `buy` command, for one task (`command.py`) or for a file of tasks (`batch*.py`)."""
