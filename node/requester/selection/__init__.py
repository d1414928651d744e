"""Searching the mesh for providers, and choosing one of them for `buy any`."""
