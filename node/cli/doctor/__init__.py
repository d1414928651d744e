"""Checks of a node and its host. They change nothing, and never open the journal."""
