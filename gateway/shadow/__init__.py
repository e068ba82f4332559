"""Live shadowing: copies of real requests, sent to a candidate backend whose answers no caller sees."""
