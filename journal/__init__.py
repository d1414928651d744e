"""The journal: one SQLite database that holds everything a node knows. All SQL is here."""
