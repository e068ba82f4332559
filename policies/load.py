"""What one backend is busy with, kept as running values so that no decision loops over requests.

- The gateway's own requests count from the moment of choice. Scrapes add only what others send.
- Nobody reports each token. Contexts grow with a step clock that runs at the predicted step time.
- Prefill is served in order, so a first token says that all prefill sent before it is done.
"""

from collections import OrderedDict
from math import exp, inf

from policies.profile import Profile, Shape

_PREFILL_SHARE_MEMORY_S = 20.0
_MAX_PREFILL_SHARE = 0.8
# A scrape that is this old says nothing of the present.
_SCRAPE_LIFETIME_S = 5.0
_SEQUENCE_LIMIT_LIFETIME_S = 60.0
# Others' requests are taken to hold this much context when the backend does not say.
_UNKNOWN_CONTEXT_TOKENS = 1024


class Ticket:
    """One request's part in a backend's load."""

    __slots__ = ("prefill_mark_s", "prefill_s", "shape", "step_mark")

    def __init__(self, shape: Shape, prefill_s: float, prefill_mark_s: float, step_mark: float) -> None:
        self.shape = shape
        self.prefill_s = prefill_s
        self.prefill_mark_s = prefill_mark_s  # all the prefill ever sent, up to and including this
        self.step_mark = step_mark  # the step clock at its first token


class Load:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.requests = 0
        self.own_sequences = 0
        self.other_sequences = 0
        # As of `updated_s`, own and others' together:
        self.sequences = 0
        self.kv_tokens = 0.0
        self.step_s = profile.base_s
        self.prefill_share = 0.0
        self.updated_s = -inf
        # The backend's limits: the profile's, unless scrapes show otherwise.
        self.max_sequences = profile.max_seqs
        self.kv_capacity_tokens = profile.kv_tokens

        self._prompt_tokens = 0
        self._output_tokens = 0
        self._steps = 0.0
        self._step_marks = 0.0
        self._prefill_sent_s = 0.0
        self._prefill_done_s = -inf
        self._awaited: OrderedDict[Ticket, None] = OrderedDict()  # streams with no first token yet
        self._awaited_due_s = inf  # when the oldest of them should show it
        self._behind_awaited_s = 0.0
        self._other_kv_tokens = 0.0
        self._peak_own_sequences = 0
        self._scraped_s = -inf
        self._running_while_queued: int | None = None
        self._limit_seen_s = -inf

    def backlog_s(self, now_s: float) -> float:
        """Seconds until the prefill already sent is done.

        A first token that is overdue is expected to take as long again. That shows the queue of a backend
        that publishes no metrics, or is slower than its profile.
        """
        if now_s > self._awaited_due_s:
            return now_s - self._awaited_due_s + self._behind_awaited_s
        return self._prefill_done_s - now_s if self._prefill_done_s > now_s else 0.0

    def mean_output_tokens(self, otherwise: float) -> float:
        return self._output_tokens / self.own_sequences if self.own_sequences else otherwise

    def add(self, shape: Shape, streamed: bool, now_s: float) -> Ticket:
        self._advance(now_s)
        profile = self.profile
        work_s = profile.prefill_work_s(shape)
        prefill_s = work_s + (shape.input_tokens - shape.cached_tokens) / profile.chunk_tokens * self.step_s
        self._prefill_sent_s += prefill_s
        self._prefill_done_s = max(self._prefill_done_s, now_s) + prefill_s
        self.prefill_share = min(self.prefill_share + work_s / _PREFILL_SHARE_MEMORY_S, _MAX_PREFILL_SHARE)
        ticket = Ticket(shape, prefill_s, self._prefill_sent_s, self._steps)
        if self._awaited:
            self._behind_awaited_s += prefill_s
        elif streamed:
            self._awaited_due_s = self._prefill_done_s + 2 * self.step_s
            self._behind_awaited_s = 0.0
        if streamed:
            self._awaited[ticket] = None
        self._count(ticket, 1)
        if self.own_sequences > self._peak_own_sequences:
            self._peak_own_sequences = self.own_sequences
        return ticket

    def first_token(self, ticket: Ticket, now_s: float) -> None:
        self._advance(now_s)
        self._step_marks += (self._steps - ticket.step_mark) * ticket.shape.sequences
        ticket.step_mark = self._steps
        if ticket in self._awaited:
            while self._awaited.popitem(last=False)[0] is not ticket:
                pass
            self._prefill_done_s = now_s + self._prefill_sent_s - ticket.prefill_mark_s
            self._await_next(ticket, now_s)
        self._total()

    def remove(self, ticket: Ticket, now_s: float) -> None:
        self._advance(now_s)
        if ticket in self._awaited:
            was_oldest = next(iter(self._awaited)) is ticket
            del self._awaited[ticket]
            self._prefill_done_s -= ticket.prefill_s
            if was_oldest:
                self._await_next(ticket, now_s)
        self._count(ticket, -1)

    def scraped(
        self, running: int, waiting: int, kv_usage: float | None, kv_tokens: int | None, now_s: float
    ) -> None:
        self._advance(now_s)
        self._scraped_s = now_s
        self.kv_capacity_tokens = kv_tokens or self.profile.kv_tokens
        # The figures date from some moment since the last scrape, so any of ours since then may be in them.
        self.other_sequences = others = max(0, running + waiting - self._peak_own_sequences)
        self._peak_own_sequences = self.own_sequences
        if kv_usage and running:
            self._other_kv_tokens = others * kv_usage * self.kv_capacity_tokens / running
        else:
            self._other_kv_tokens = others * _UNKNOWN_CONTEXT_TOKENS
        self._infer_sequence_limit(running, waiting, now_s)
        self._total()

    def refresh(self, now_s: float) -> None:
        """Bring the running values up to the present."""
        self._advance(now_s)
        if now_s - self._scraped_s > _SCRAPE_LIFETIME_S:
            self.other_sequences = 0
            self._other_kv_tokens = 0.0
        if now_s - self._limit_seen_s > _SEQUENCE_LIMIT_LIFETIME_S:
            self.max_sequences = self.profile.max_seqs
        self._total()

    def _infer_sequence_limit(self, running: int, waiting: int, now_s: float) -> None:
        """vLLM does not publish its limit. It is what runs while others wait for no prefill of ours."""
        queued = waiting > 0 and self._prefill_done_s <= now_s
        if queued and running == self._running_while_queued:
            self.max_sequences = max(running, 1)
            self._limit_seen_s = now_s
        elif running > self.max_sequences:
            self.max_sequences = max(running, self.profile.max_seqs)
        self._running_while_queued = running if queued else None

    def _await_next(self, previous: Ticket, now_s: float) -> None:
        if self._awaited:
            mark_s = next(iter(self._awaited)).prefill_mark_s
            self._awaited_due_s = now_s + mark_s - previous.prefill_mark_s + 2 * self.step_s
            self._behind_awaited_s = self._prefill_sent_s - mark_s
        else:
            self._awaited_due_s = inf

    def _advance(self, now_s: float) -> None:
        elapsed_s = now_s - self.updated_s
        if elapsed_s > 0:
            if self.own_sequences:
                self._steps += elapsed_s * (1 - self.prefill_share) / self.step_s
            self.prefill_share *= exp(-elapsed_s / _PREFILL_SHARE_MEMORY_S)
            self.updated_s = now_s

    def _count(self, ticket: Ticket, sign: int) -> None:
        shape = ticket.shape
        self.requests += sign
        self.own_sequences += sign * shape.sequences
        self._prompt_tokens += sign * shape.input_tokens
        self._output_tokens += sign * shape.output_tokens
        self._step_marks += sign * shape.sequences * ticket.step_mark
        if not self.requests:
            self._steps = self._step_marks = 0.0
            self._prefill_done_s = -inf
        self._total()

    def _total(self) -> None:
        profile = self.profile
        generated = self.own_sequences * self._steps - self._step_marks
        # A profile that is too fast must not invent contexts far longer than the answers expected.
        if generated > 2 * self._output_tokens:
            generated = 2 * self._output_tokens
        self.sequences = sequences = self.own_sequences + self.other_sequences
        self.kv_tokens = kv_tokens = self._prompt_tokens + generated + self._other_kv_tokens
        self.step_s = (
            profile.base_s
            + profile.per_decode_seq_s * (sequences if sequences < self.max_sequences else self.max_sequences)
            + profile.per_kv_token_s
            * (kv_tokens if kv_tokens < self.kv_capacity_tokens else self.kv_capacity_tokens)
        ) or 1e-6
