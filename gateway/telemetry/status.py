"""The gateway's present state, as `/farebox/status` serves it."""

from time import monotonic
from typing import Any

from msgspec.structs import asdict

from backends.backend import Backend
from backends.metrics import Scrape
from gateway.recording.messages import KINDS
from gateway.service import Service
from gateway.shadow.rules import Rule
from policies.money import format_usd
from policies.replica import Replica
from policies.token_price import TokenPrice


def gateway_status(service: Service) -> dict[str, Any]:
    reason = service.not_ready_because()
    held_by_tier = service.fleet.held.count_by_tier()
    return {
        "ready": reason is None,
        "reason": reason,
        "in_flight": len(service.relay.exchanges),
        "policy": service.config.policy,
        "learn": service.config.learn,
        "queue": {
            "requests": sum(held_by_tier.values()),
            "by_tier": held_by_tier,
            "oldest_wait_s": round(service.fleet.held.oldest_wait_s(), 3),
        },
        "prediction_error": {
            "input_tokens": service.estimator.input_errors.median(),
            "output_tokens": service.estimator.output_errors.median(),
        },
        "ledger": {
            "journal_writable": service.recorder.writable,
            "database_healthy": service.writer.healthy,
            "lag_s": round(service.writer.lag_s, 1),
        },
        "backends": [_backend(service, replica, backend) for replica, backend in service.fleet.by_name()],
        "shadow": [_shadow(service, rule) for rule in service.mirror.rules],
        "records": {
            kind: {"written": service.scribe.written[kind], "lost": service.scribe.lost[kind]}
            for kind in KINDS
        },
    }


def _shadow(service: Service, rule: Rule) -> dict[str, Any]:
    counts = rule.counts
    return {
        "rule": rule.name,
        "to": rule.config.to,
        "sample": rule.config.sample,
        "in_flight": counts.in_flight,
        "sent": counts.sent,
        "dropped": counts.dropped.total(),
        "failed": counts.failed.total(),
        "dropped_by_cause": dict(counts.dropped),
        "failed_by_cause": dict(counts.failed),
        "runs": str(service.config.data_dir / rule.folder),
    }


def _backend(service: Service, replica: Replica, backend: Backend) -> dict[str, Any]:
    dispatcher = service.fleet.dispatcher_of(replica)
    prefill, decode = dispatcher.token_prices(replica, monotonic())
    policy = dispatcher.settings.policy
    scrape = backend.scrape or Scrape()
    return {
        "name": replica.name,
        "state": replica.state.value,
        "reason": backend.health.reason,
        "copies_only": service.fleet.takes_copies(replica),
        "models": list(replica.context_by_model),
        "usd_per_hour": None
        if backend.spec.billed_per_token
        else format_usd(replica.tariff.rent_nano_per_hour),
        "in_flight": replica.load.requests,
        "running": scrape.running,
        "waiting": scrape.waiting,
        "kv_usage": scrape.kv_usage,
        "prefill_usd_per_million": _price(prefill),
        "decode_usd_per_million": _price(decode),
        "learned": None if backend.spec.billed_per_token else _learned(replica, policy),
    }


def _learned(replica: Replica, policy: str) -> dict[str, Any]:
    return {
        "profile": asdict(replica.tariff.profile),
        "samples": replica.learner.samples,
        "timing_error": replica.learner.timing_error,
        "prefix_trust": replica.cache.trust,
        "warming_up": policy == "cost" and replica.ramp_began_s is not None,  # the baselines have no ramp
    }


def _price(price: TokenPrice) -> dict[str, str]:
    return {
        "fare": format_usd(price.fare_nano),
        "queue": format_usd(price.queue_nano),
        "total": format_usd(price.fare_nano + price.queue_nano),
    }
