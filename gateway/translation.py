"""Between the config, a backend and the dispatcher, which know nothing of each other's types."""

from backends.backend import BackendSpec
from backends.metrics import Scrape
from gateway.config.schema import BackendConfig, Config
from policies.room import Reading


def reading_of(scrape: Scrape) -> Reading:
    return Reading(
        running=scrape.running or 0,
        waiting=scrape.waiting or 0,
        kv_usage=scrape.kv_usage,
        kv_tokens=scrape.kv_tokens,
        prompt_tokens_total=scrape.prompt_tokens_total,
        cached_tokens_total=scrape.cached_tokens_total,
        generation_tokens_total=scrape.generation_tokens_total,
        prefix_caching=scrape.prefix_caching,
        offloaded_tokens_total=scrape.offloaded_tokens_total,
        deferred=scrape.deferred or 0,
        inter_token_s=scrape.inter_token_s,
        step_tokens=scrape.step_tokens,
    )


def backend_spec(entry: BackendConfig, config: Config) -> BackendSpec:
    return BackendSpec(
        name=entry.name,
        address=entry.address,
        api_key=entry.api_key.get_secret_value() if entry.api_key else None,
        ca_file=entry.ca_file,
        transport="httpx" if entry.uses_httpx else "pool",
        billed_per_token=entry.billed_per_token,
        models=entry.models,
        takes_adapters=entry.pool is not None,
        context_tokens=entry.context_tokens,
        connect_timeout_s=config.timeouts.connect,
        stall_timeout_s=config.timeouts.first_token,
        probe_interval_s=config.probe_interval,
        scrape_interval_s=config.scrape_interval,
    )
