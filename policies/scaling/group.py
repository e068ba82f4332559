"""Scaling the pools that serve the same models: meter the work, forecast it, and buy the cheapest mix."""

from collections.abc import Mapping
from functools import partial
from math import exp, inf

from policies.conversations import USABLE_CACHE_SHARE
from policies.dispatcher import Dispatcher
from policies.peers import Peers
from policies.peers.report import GroupNews
from policies.replica import Replica
from policies.scaling.forecast import Forecast
from policies.scaling.members import REPLACEMENT_LEAD_S, Members
from policies.scaling.meter import IDLE_S, Meter, Size
from policies.scaling.mix import Mix
from policies.scaling.shortfall import Shortfall
from policies.scaling.supply import Supply
from policies.scaling.terms import Advice
from policies.scaling.work import Need, Work
from policies.targets import LatencyTargets

_SETTLING_S = 900.0  # after a start too little is known of the traffic to give anything back
_TRICKLE_REPLICAS = 1e-3
_PAYBACK_RANGE_S = (1200.0, 6 * 3600.0)
_SHARE_MEMORY_S = 300.0


class Group:
    def __init__(self) -> None:
        self.meter = Meter()
        self.shortfall = Shortfall()
        self._forecast = Forecast()
        self._began_s = self._changed_s = inf
        # Fading counts of requests, from when peers were last heard, and how many gateways there were.
        self._own_requests = self._peers_requests = 0.0
        self._counted_s, self._gateways = -inf, 1
        self._stands_for = 1.0  # the requests that each of its own is taken for

    def arrived(self, size: Size, requests: int, work: Work, now_s: float) -> None:
        if self._stands_for == 1.0:
            self._own_requests += requests
        else:
            work = work.times(self._stands_for)
        self.meter.arrived(size, requests, work, now_s)

    def hear(self, news: GroupNews, now_s: float) -> None:
        self._stands_for = 1.0
        for each in news.arrivals:
            self._peers_requests += each.requests
            self.meter.arrived((*each.size, each.shut), each.requests, Work(*each.work), now_s)
        if news.targets is not None:
            self.meter.hold_to(LatencyTargets(*news.targets), now_s)
        self.meter.answered(Work(*news.predicted), Work(*news.used))
        self.shortfall.answered(news.answers, min(news.late, news.answers))

    def advise(
        self,
        dispatcher: Dispatcher,
        pools: list[Members],
        others: list[Replica],
        headroom: float,
        led: Mapping[str, Advice],
        now_s: float,
    ) -> list[Advice]:
        """`led` is the leader's advice, if another gateway leads. The forecast is kept up all the same."""
        meter = self.meter
        if self._began_s == inf:
            self._began_s = self._changed_s = now_s
        self._allow_for_unheard(dispatcher.peers, now_s)
        meter.advance(now_s)
        targets = meter.tightest or dispatcher.settings.targets
        boot_s = max(pool.terms.boot_s for pool in pools)
        staying = [each for each in others if each.expires_s - now_s >= boot_s + REPLACEMENT_LEAD_S]
        supply = Supply(pools, staying, meter.mix(), targets.per_token_s)
        arriving = meter.per_second()
        slack_s = targets.first_token_allowance_s(meter.mean_prompt_tokens())
        burstiness = meter.burstiness(supply.prefill_unit, slack_s)
        self._forecast.hear(arriving, burstiness, supply.work_unit, boot_s, now_s)
        need = self._forecast.need(supply.work_unit, supply.prefill_unit)
        need = need.times(self.shortfall.factor * (1 + headroom))
        # Users whose turns are held send no more, so the work that arrives cannot show that cache is short.
        wanted_tokens = dispatcher.conversations.wanted_tokens
        models = {model for pool in pools for model in pool.terms.models}
        cache_tokens = sum(wanted_tokens.get(model, 0.0) for model in models)
        cache_replicas = cache_tokens / (USABLE_CACHE_SHARE * pools[0].cache_tokens)
        need = need._replace(work=max(need.work, cache_replicas * (1 + headroom)))
        if now_s - meter.arrived_s <= IDLE_S:
            need = need._replace(work=max(need.work, _TRICKLE_REPLICAS))

        is_unsure = now_s - self._began_s < _SETTLING_S or dispatcher.peers.misses_some(now_s)
        counts = self._size(pools, supply, need, is_unsure, now_s)
        ready = supply.with_others([pool.ready for pool in pools])
        self.shortfall.judge(supply.mix(need).covers(ready), now_s)
        present = supply.mix(Need(supply.work_unit.seconds(arriving), 0.0))
        busy = present.busy_replicas(supply.with_others(counts))
        mix = supply.attainable_mix(need)
        return [
            pool.follow(dispatcher, led[pool.terms.name], now_s)
            if pool.terms.name in led
            else pool.advise(
                dispatcher, counts[number], partial(_take, mix, ready, number), busy[number], now_s
            )
            for number, pool in enumerate(pools)
        ]

    def _allow_for_unheard(self, peers: Peers, now_s: float) -> None:
        """While it is cut off, a gateway takes the fleet's traffic to be the same multiple of its own."""
        if peers.is_cut_off:
            self._began_s = now_s
        if peers.is_cut_off and not peers.by_id:
            self._stands_for = min(1 + self._peers_requests / (self._own_requests + 1), self._gateways)
            return
        kept = exp((self._counted_s - now_s) / _SHARE_MEMORY_S) if self._counted_s > -inf else 1.0
        self._own_requests *= kept
        self._peers_requests *= kept
        self._counted_s, self._stands_for = now_s, 1.0
        if peers.by_id:
            self._gateways = len(peers.by_id) + 1

    def _size(
        self, pools: list[Members], supply: Supply, need: Need, is_unsure: bool, now_s: float
    ) -> list[int]:
        present = [pool.planned for pool in pools]
        # A fleet that has suited the traffic for long is likely to for long, so a trade has longer to pay.
        payback_s = min(max(now_s - self._changed_s, _PAYBACK_RANGE_S[0]), _PAYBACK_RANGE_S[1])
        counts = supply.cheapest(need, present, payback_s)
        if counts != present:
            self._changed_s = now_s
        for pool, count in zip(pools, counts, strict=True):
            pool.plan(count, now_s)
        if any(pool.is_stocked_out(now_s) for pool in pools):
            # Keep asking for it, but meanwhile have the others make up for it.
            most = [pool.ready if pool.is_stocked_out(now_s) else pool.terms.max_replicas for pool in pools]
            instead = supply.cheapest(need, [pool.needed for pool in pools], payback_s, most)
            counts = list(map(max, counts, instead))
        return [max(count, pool.floor(is_unsure)) for count, pool in zip(counts, pools, strict=True)]


def _take(mix: Mix, ready: list[int], number: int, replicas: int) -> bool:
    """Count some of a pool's ready replicas as gone, if the rest are enough without them."""
    ready[number] -= replicas
    if mix.covers(ready):
        return True
    ready[number] += replicas
    return False
