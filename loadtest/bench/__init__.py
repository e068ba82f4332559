"""The CPU and memory that Farebox spends on proxying, beside its peers: `python -m loadtest.bench`.

A peer is a `Target` in `targets.py`. A measure is an entry of `MEASURES` in `measures.py`.
"""

from policies.errors import FareboxError


class BenchError(FareboxError):
    """The run's figures cannot be trusted, so none are printed."""
