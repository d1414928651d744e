"""Large inputs and results: files named by their BLAKE3 hash, and their transfer between nodes."""
