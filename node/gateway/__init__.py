"""`tallynode gateway`: mesh services as the skills of a standard A2A 1.0 agent."""
