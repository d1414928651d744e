"""Helpers that any part may use: errors, trio helpers, logging, serving TCP and HTTP, sd_notify."""
