"""The names of the files in a node's directory. Every command imports this module."""

CONFIG = "node.toml"
IDENTITY_KEY = "identity.key"
MESH_KEY = "mesh.psk"
JOURNAL = "journal.db"
ARTIFACTS = "artifacts"
STORE, WORK, RESULTS = "store", "work", "results"  # These are inside ARTIFACTS.
HOMES = "homes"
ADMIN_SOCKET = "admin.sock"
