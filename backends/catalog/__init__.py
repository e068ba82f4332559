"""What is known about hardware before it serves a request: specifications, limits and starting profiles."""
