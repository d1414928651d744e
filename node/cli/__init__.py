"""The command line, which is a thin client of the admin API.

`program.py` lists every command and names its module in `commands/`. `support/` holds what the
commands share.
"""
