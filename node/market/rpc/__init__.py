"""The market over the mesh: serving ours, and calling those of peers."""
