"""A backend's health, from probes and from real traffic.

Probes decide between unhealthy and not. Requests decide between failing and ready: vLLM answers `/health`
with 200 while it shuts down, so only a real generation brings a failing backend back.
"""

from policies.replica import State

_PROBE_FAILURES_TO_LEAVE = 2
_REQUEST_FAILURES_TO_LEAVE = 3


class Health:
    """A method that returns a bool says whether the state changed."""

    def __init__(self) -> None:
        self.state = State.STARTING
        self.reason: str | None = None
        self.successes = 0
        self.probe_failures = 0
        self._request_failures = 0
        self._request_failure: str | None = None
        self._failure_confirmed = False

    @property
    def can_serve(self) -> bool:
        """Failed requests alone do not make the gateway unready, or one caller could take it out."""
        return self.state is State.READY or (self.state is State.FAILING and not self._failure_confirmed)

    def confirm_failure(self) -> None:
        self._failure_confirmed = True

    def probe_passed(self) -> bool:
        self.probe_failures = 0
        return self._follow_requests()

    def probe_failed(self, reason: str) -> bool:
        self.probe_failures += 1
        if self.state is State.STARTING:
            return self._become(State.STARTING, reason)
        return self.probe_failures >= _PROBE_FAILURES_TO_LEAVE and self._become(State.UNHEALTHY, reason)

    def generated(self) -> bool:
        self.successes += 1
        self._request_failures = 0
        self._failure_confirmed = False
        return self.state is State.FAILING and self._follow_requests()

    def request_failed(self, reason: str, conclusive: bool) -> bool:
        """A conclusive failure, such as a refused connection, cannot be one request's own fault."""
        self._request_failures += _REQUEST_FAILURES_TO_LEAVE if conclusive else 1
        self._request_failure = reason
        self._failure_confirmed |= conclusive
        return self.state is State.READY and self._follow_requests()

    def _follow_requests(self) -> bool:
        if self._request_failures >= _REQUEST_FAILURES_TO_LEAVE:
            return self._become(State.FAILING, f"requests fail: {self._request_failure}")
        return self._become(State.READY, None)

    def _become(self, state: State, reason: str | None) -> bool:
        changed = (state, reason) != (self.state, self.reason)
        self.state, self.reason = state, reason
        return changed
