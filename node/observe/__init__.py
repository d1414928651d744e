"""Monitoring: the stream of changes, the values behind the metrics, and the metrics port."""
