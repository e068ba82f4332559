"""Sending a capture, a trace, a batch file or a workload to an endpoint, and writing the run."""
