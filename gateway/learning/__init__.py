"""What the gateway has learned, kept across reloads and restarts."""
