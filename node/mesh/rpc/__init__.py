"""Making RPC calls over links, and serving the calls that peers make."""
