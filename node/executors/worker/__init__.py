"""The `worker` executor, which sends many tasks to each of a few long-running processes."""
