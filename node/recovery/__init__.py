"""What an operator uses after a fault: the unresolved queues, alerts, audit, backup and restore."""
