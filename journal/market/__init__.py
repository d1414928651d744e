"""The market's tables, records and SQL: profiles and the ledger, listings, and tasks."""
