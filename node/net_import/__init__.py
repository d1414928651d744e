"""Taking over from Net: its stores become rows of the journal."""
