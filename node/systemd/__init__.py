"""Installing a node as a systemd service, and keeping its files from the user that runs tasks."""
