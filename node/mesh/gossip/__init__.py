"""How neighbours tell each other which nodes exist and how to reach those nodes."""
