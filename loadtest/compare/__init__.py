"""Two runs compared pair by pair: intervals, a verdict, and thresholds for a rollout."""
