"""The HTTP server of the admin socket. It knows nothing about particular routes."""
