"""vLLM's HTTP API around the simulated engine."""
