"""The commands. Each module is named after its command, or after one of a few related ones."""
