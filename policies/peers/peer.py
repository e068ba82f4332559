"""Another gateway, and its part in each backend's load and cache."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from math import inf

from policies.conversations import Conversations
from policies.deadlines import Deadline
from policies.learner import Work
from policies.load import Counts, Ticket
from policies.peers.outbox import MAX_DEADLINES
from policies.peers.report import BackendNews, Prompt, Report, ScalingNews
from policies.prefix_index import Prefix
from policies.replica import Replica

_MAX_TICKETS = 256
_NOTHING = Counts()
_UNDESCRIBED = Prompt(left_tokens=1)  # the first release sends only hashes


class Peer:
    def __init__(self, conversations: Conversations, block_ends: Sequence[int]) -> None:
        self.heard_s = -inf
        self.scaling: ScalingNews | None = None  # the latest
        self._conversations = conversations
        self._block_ends = block_ends
        self._shares: dict[str, Share] = {}

    def hear_backends(self, report: Report, fleet: Mapping[str, Replica], learns: bool, now_s: float) -> None:
        shares = self._shares
        if report.is_whole:
            for name in shares.keys() - {news.name for news in report.backends}:
                shares.pop(name).end(False, now_s)
        for news in report.backends:
            if (replica := fleet.get(news.name)) is None:
                continue
            share = shares.get(news.name)
            if share is None:
                share = shares[news.name] = Share(replica)
                if not news.prefill_tokens:  # they were there before, so scrapes took them for strangers'
                    replica.room.count_as_others(-news.sequences, -news.prompt_tokens)
            share.hear(news, now_s)
            if news.prefill_tokens and replica.ramp_began_s == inf:
                replica.ramp_began_s = now_s
            if replica.tariff.token_prices is None:
                share.learn(news, learns, now_s)
                self._hear_prompts(news, replica, now_s)

    def keep_to(self, fleet: Mapping[str, Replica]) -> None:
        """Forget backends that have left, or whose name another has taken."""
        for name, share in list(self._shares.items()):
            if fleet.get(name) is not share.replica:
                self._shares.pop(name).end(False, self.heard_s)

    def end(self, may_still_run: bool, now_s: float) -> None:
        for share in self._shares.values():
            share.end(may_still_run, now_s)

    def _hear_prompts(self, news: BackendNews, replica: Replica, now_s: float) -> None:
        cache, profile, other_tokens = replica.cache, replica.tariff.profile, news.released_tokens
        conversations, model = self._conversations, next(iter(replica.context_by_model), "")
        for hashes, prompt in zip(news.prefixes, chain(news.prompts, repeat(_UNDESCRIBED)), strict=False):
            if not hashes:
                continue
            hashes = hashes[: len(self._block_ends)]
            prefix = Prefix(hashes, self._block_ends, prompt.tokens_per_unit, prompt.cache_key)
            if prompt.left_tokens:
                cache.release(prefix, prompt.left_tokens, profile)
                other_tokens -= prompt.left_tokens
                if (conversation := conversations.find(prefix)) is not None:
                    conversation.paused_s = now_s
            else:
                cache.hold(prefix, profile)
                if not prompt.is_flex and (conversation := conversations.resume(prefix, model, now_s)):
                    conversations.place(conversation, prefix, replica)
        if other_tokens > 0:
            cache.release(None, other_tokens, profile)


class Share:
    """One peer's requests on one backend, kept in that backend's load as if they were this gateway's own.

    The prompts of one report make one ticket. It joins the model's prefill in the order heard, and the
    peer's first tokens correct the model as this gateway's do.
    """

    __slots__ = ("_counts", "_prefilled", "_sent", "_tickets", "replica")

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self._counts = _NOTHING
        self._sent = self._prefilled = 0
        self._tickets: deque[tuple[int, Ticket]] = deque()  # each with the number of its last sequence

    def hear(self, news: BackendNews, now_s: float) -> None:
        load, tickets = self.replica.load, self._tickets
        load.advance(now_s)
        if news.sent < self._sent:  # it has begun to count again
            self._drop_tickets(now_s)
            self._prefilled = 0
        if news.refused_tokens:
            self._refuse(news.refused_tokens, now_s)
        if news.prefill_tokens:
            if len(tickets) >= _MAX_TICKETS:
                load.drop_peer_prompts(tickets.popleft()[1], False, now_s)
            ticket = load.add_peer_prompts(
                news.prefill_tokens, news.attention_pairs, news.awaits_first_token, now_s - news.sent_ago_s
            )
            tickets.append((news.sent, ticket))
        if news.prefilled > self._prefilled:
            self._prefilled = news.prefilled
            while tickets and tickets[0][0] <= news.prefilled:
                load.prefilled_up_to(tickets.popleft()[1], now_s - news.prefilled_ago_s)
        if not news.requests:
            self._drop_tickets(now_s)
        elif not news.awaits_first_token:
            for _, ticket in tickets:
                load.stop_awaiting(ticket, now_s)
        before, decoding = self._counts, min(news.decoding, news.sequences)
        self._counts = counts = Counts(
            news.requests,
            news.sequences,
            decoding,
            news.prompt_tokens,
            news.decoding_prompt_tokens,
            news.output_tokens,
            news.pending_prefill_tokens,
            load.step_marks_for(decoding, news.generated_tokens),
        )
        sent = min(max(news.sent - self._sent, 0), news.sequences)
        self._sent = news.sent
        load.shift_peers(before, counts, sent)
        deadlines = [
            Deadline(
                each.tenant,
                each.value,
                each.is_spare,
                now_s + each.first_token_in_s,
                each.per_token_s,
                each.answer_tokens,
                self.replica.deadlines.steps - each.generated_tokens,
                is_flex=each.is_flex,
            )
            for each in news.deadlines[:MAX_DEADLINES]
        ]
        self.replica.deadlines.set_peer(self, deadlines)

    def learn(self, news: BackendNews, learns: bool, now_s: float) -> None:
        replica = self.replica
        replica.count_first_tokens(news.first_tokens)
        if news.unchecked_hit_tokens:
            replica.check_cache(news.unchecked_hit_tokens, None)
        if news.timings and learns:
            wants = replica.learner.wants_sample
            for timing in [each for each in news.timings if wants(now_s - each.began_ago_s, now_s)]:
                replica.observe((Work(*timing.work), timing.elapsed_s, timing.slack_s), now_s)

    def end(self, may_still_run: bool, now_s: float) -> None:
        """With `may_still_run`, its requests count as strangers' until the next scrape shows."""
        load = self.replica.load
        load.advance(now_s)
        self._drop_tickets(now_s)
        self.replica.deadlines.set_peer(self, [])
        counts = self._counts
        if may_still_run:
            self.replica.room.count_as_others(counts.sequences, counts.prompt_tokens)
        load.peak_counted_sequences -= counts.sequences
        load.shift_peers(counts, _NOTHING, 0)

    def _refuse(self, tokens: float, now_s: float) -> None:
        tickets = self._tickets
        while tickets and 2 * tokens >= tickets[-1][1].uncached_tokens:
            ticket = tickets.pop()[1]
            tokens -= ticket.uncached_tokens
            self.replica.load.drop_peer_prompts(ticket, True, now_s)

    def _drop_tickets(self, now_s: float) -> None:
        while self._tickets:
            self.replica.load.drop_peer_prompts(self._tickets.pop()[1], False, now_s)
