"""The market on the mesh: `server` answers peers, and `client` calls the markets of peers."""
