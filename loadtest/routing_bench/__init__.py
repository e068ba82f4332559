"""The routing benchmark: `python -m loadtest.routing_bench --traces DIR`. Its hardware is simulated."""
