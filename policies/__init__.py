"""Decisions about money and routing. Nothing here does I/O, reads a clock or uses global randomness."""
