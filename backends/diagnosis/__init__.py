"""Examining a backend for `farebox check --live`."""
