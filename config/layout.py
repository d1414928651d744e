"""The names of the files in a node's directory. Every command imports this module."""

CONFIG = "node.toml"
IDENTITY_KEY = "identity.key"
MESH_KEY = "mesh.psk"
# A rotation writes the mesh key here if MESH_KEY is a systemd credential. This takes precedence.
ROTATED_MESH_KEY = "mesh.psk.rotated"
ROSTER = "mesh.roster"  # This is a secret, because the roster holds the mesh key.
GATEWAY_KEY = "gateway.key"
JOURNAL = "journal.db"
ARTIFACTS = "artifacts"
STORE, WORK, RESULTS = "store", "work", "results"  # These are inside ARTIFACTS.
HOMES = "homes"
ADMIN_SOCKET = "admin.sock"
