"""The `import` command, which turns the stores of a stopped Net node into journal records.

`stores` finds and parses Net's files, and `formats` describes their records. `receipts`, `sales`
and `purchases` convert the records, `plan` selects those of this node, and `importer` writes them.
"""
