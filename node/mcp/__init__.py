"""`tallynode mcp`: buying and the market as tools for a model."""
