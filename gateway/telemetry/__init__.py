"""Metrics and logs. Neither holds a key or a prompt."""
