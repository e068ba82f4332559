"""Offline work: the demo and the benchmarks. Nothing here runs inside the serving process."""
