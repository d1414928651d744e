"""The server of the admin API: HTTP/2 on a unix socket in the node's directory.

The endpoints and their structs are declared in wire/admin. `http/` speaks the protocol, `routes/`
has a handler for each endpoint, and node/process.py gives each group of routes the parts it needs.
"""
