"""The runner, a process that runs tasks under another user, and the daemon's client of it."""
