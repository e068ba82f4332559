"""The other gateways in front of the same fleet.

A transport waits `interval_s`, publishes `report` if it `is_due`, and passes every other gateway's reports to
`heard`. It calls the dispatcher's `release` after `heard` and `left`. While no peer is heard, nothing is
recorded and no decision changes.
"""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Protocol

from policies.conversations import Conversations
from policies.peers.outbox import Outbox
from policies.peers.peer import Peer
from policies.peers.report import Report, ScalingNews
from policies.peers.turns import Turns
from policies.placement import Listener
from policies.queue import HoldQueue
from policies.recent import RecentMap
from policies.replica import Replica, State
from policies.settings import RoutingSettings

SILENCE_S = 2.0
MAX_PEERS = 256

_HEARTBEAT_S = 0.5
_INTERVAL_RANGE_S = (0.02, 0.25)
_ALONE_INTERVAL_S = 0.1
_NETWORK_S = 0.005
_WHOLE_RANGE_S = (1.0, 5.0)
# The interval aims at this share of a core, for messages and the backends and tenants in them. In a large
# fleet few of a report's requests share a backend, so there the cost follows their rate all the same.
_CORE_SHARE = 0.03
_WHOLE_CORE_SHARE = 0.01
_MESSAGE_CPU_S = 100e-6
_ENTRY_CPU_S = 10e-6
_ENTRIES_MEMORY_REPORTS = 16
_MISSED_FOR_S = 900.0


class Adviser(Protocol):
    """Takes part in the scaling advice."""

    has_news: bool

    def report(self, now_s: float) -> ScalingNews: ...

    def heard(self, gateway_id: str, news: ScalingNews, now_s: float) -> None: ...


class Local(Protocol):
    """The parts of this gateway's dispatcher that peers' reports reach."""

    settings: RoutingSettings
    queue: HoldQueue
    conversations: Conversations
    listeners: list[Listener]


class Peers:
    def __init__(self, local: Local) -> None:
        # The transport sets these three.
        self.block_ends: Sequence[int] = range(512, 2**31, 512)  # as in every `Prefix`
        self.gateway_id = ""
        self.is_cut_off = False  # it cannot hear, so there may be peers that it does not know
        self.interval_s = _ALONE_INTERVAL_S
        # Out of the fleet, but a drain still waits for every gateway's requests there. Set before the fleet.
        self.leaving: list[Replica] = []
        self.adviser: Adviser | None = None
        self.by_id: dict[str, Peer] = {}
        self.outbox: Outbox | None = None  # while there are peers
        self.turns = Turns(local.queue)
        self._local = local
        self._fleet: dict[str, Replica] = {}
        self._silent_s: RecentMap[str, float] = RecentMap(MAX_PEERS)  # when each fell silent
        self._reported_s = self._beat_due_s = self._whole_due_s = -inf
        self._entries = 0.0  # in a usual report

    def set_fleet(self, replicas: Iterable[Replica]) -> None:
        # A backend that is draining after a change gives way to its successor.
        in_turn = sorted((*self.leaving, *replicas), key=lambda replica: replica.state is not State.DRAINING)
        self._fleet = {replica.name: replica for replica in in_turn}
        self.turns.set_fleet(self._fleet)
        for peer in self.by_id.values():
            peer.keep_to(self._fleet)

    @property
    def due_s(self) -> float:
        """When there is next something to say."""
        outbox, adviser = self.outbox, self.adviser
        has_news = outbox is not None and (
            outbox.backends or outbox.tenants or self.turns.has_news or (adviser and adviser.has_news)
        )
        return -inf if has_news else self._beat_due_s

    def is_due(self, now_s: float) -> bool:
        return now_s >= self.due_s

    def report(self, now_s: float) -> Report:
        """What it holds is not said again, so every report must be published."""
        self.expire(now_s)
        outbox = self.outbox or Outbox(self.turns)
        outbox.allow(min(now_s - self._reported_s, 1.0) / (len(self.by_id) + 1))
        self._reported_s = now_s
        is_whole = now_s >= self._whole_due_s or not self.by_id
        report = Report(
            is_whole,
            outbox.take_backends(self._fleet, is_whole, now_s),
            outbox.take_tenants(),
            self.turns.take_claims(now_s),
        )
        is_beat = now_s >= self._beat_due_s
        if is_beat:
            self._beat_due_s = now_s + _HEARTBEAT_S
        if self.adviser is not None and (is_beat or is_whole or self.adviser.has_news):
            report.scaling = self.adviser.report(now_s)
        entries = len(report.backends) + len(report.tenants)
        if is_whole:
            wait_s = len(self.by_id) * entries * _ENTRY_CPU_S / _WHOLE_CORE_SHARE
            self._whole_due_s = now_s + _within(wait_s, _WHOLE_RANGE_S)
        else:
            self._entries += (entries - self._entries) / _ENTRIES_MEMORY_REPORTS
            self._set_interval()
        return report

    def heard(self, gateway_id: str, report: Report, now_s: float) -> None:
        peer = self.by_id.get(gateway_id)
        if peer is None:
            self.expire(now_s)
            if gateway_id == self.gateway_id or len(self.by_id) >= MAX_PEERS:
                return
            peer = self._greet(gateway_id)
        peer.heard_s = now_s
        if report.backends or report.is_whole:
            peer.hear_backends(report, self._fleet, self._local.settings.learn, now_s)
        self.turns.hear(gateway_id, report.claims, now_s)
        for tenant in report.tenants:
            if tenant.charged_nano:
                self._local.queue.charge(tenant.name, tenant.charged_nano, now_s)
        if report.scaling is not None or report.is_whole:
            peer.scaling = report.scaling
            if report.scaling is not None and self.adviser is not None:
                self.adviser.heard(gateway_id, report.scaling, now_s)

    def left(self, gateway_id: str, now_s: float) -> None:
        """It has exited, with no request in flight."""
        self._silent_s.pop(gateway_id, None)
        if gateway_id in self.by_id:
            self._forget(gateway_id, False, now_s)

    def count(self, now_s: float) -> int:
        self.expire(now_s)
        return len(self.by_id)

    def has_fallen_silent(self, gateway_id: str) -> bool:
        return self._silent_s.get(gateway_id) is not None

    def misses_some(self, now_s: float) -> bool:
        """Whether a peer fell silent lately. It may be dead, or may still be serving, unheard."""
        return any(now_s - silent_s < _MISSED_FOR_S for silent_s in self._silent_s.values())

    def expire(self, now_s: float) -> None:
        for gateway_id in [name for name, peer in self.by_id.items() if now_s - peer.heard_s > SILENCE_S]:
            self._silent_s.put(gateway_id, now_s)
            self._forget(gateway_id, True, now_s)

    def _greet(self, gateway_id: str) -> Peer:
        self.by_id[gateway_id] = peer = Peer(self._local.conversations, self.block_ends)
        self._silent_s.pop(gateway_id, None)
        if self.outbox is None:
            self.outbox = Outbox(self.turns)
            self._local.listeners.append(self.outbox)
            self.outbox.allow(_HEARTBEAT_S)
        self._beat_due_s = self._whole_due_s = -inf
        self._set_interval()
        return peer

    def _forget(self, gateway_id: str, may_still_run: bool, now_s: float) -> None:
        self.by_id.pop(gateway_id).end(may_still_run, now_s)
        self.turns.hear(gateway_id, [], now_s)
        if not self.by_id and self.outbox is not None:
            self._local.listeners.remove(self.outbox)
            self.outbox = None
        self._set_interval()

    def _set_interval(self) -> None:
        self.turns.peers = peers = len(self.by_id)
        cpu_s = (peers + 1) * (_MESSAGE_CPU_S + self._entries * _ENTRY_CPU_S)
        self.interval_s = _within(cpu_s / _CORE_SHARE, _INTERVAL_RANGE_S) if peers else _ALONE_INTERVAL_S
        self.turns.blind_s = self.interval_s + _NETWORK_S


def _within(value: float, limits: tuple[float, float]) -> float:
    return min(max(value, limits[0]), limits[1])
