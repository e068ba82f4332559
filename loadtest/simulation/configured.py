"""The scenario that a config file describes."""

from collections.abc import Callable

from backends.catalog.hardware import find_hardware
from backends.catalog.priors import prior_for
from gateway.config.routing import routing_settings, tenant_terms
from gateway.config.schema import BackendConfig, Config
from loadtest.simulation.scenario import Scenario, SimulatedBackend
from policies.errors import InputError
from policies.profile import Profile


def scenario_from_config(
    config: Config,
    *,
    pad_tpus: bool = False,
    jitter: float = 0.0,
    seed: int = 0,
    note: Callable[[str], None] = lambda _: None,
) -> Scenario:
    """The rented backends, each with its `profile`, or else its `hardware`, as the simulated truth."""
    settings = routing_settings(config)
    backends = []
    for backend in config.live_backends:
        if backend.billed_per_token:
            note(f"{backend.name} is billed per token, so it is left out")
            continue
        if backend.profile is None and backend.hardware is None:
            note(f"{backend.name} has no `profile` or `hardware`, so it runs as the {backend.profile_source}")
        is_tpu = backend.hardware is not None and find_hardware(backend.hardware).family == "tpu"
        truth = backend.starting_profile
        prior = _uninformed_prior(backend) if settings.learn else truth
        backends.append(
            SimulatedBackend(
                backend.name, backend.rent_nano_per_hour, truth, prior, pad_tpus and is_tpu, jitter
            )
        )
    if not backends:
        raise InputError("every backend is billed per token; add one that is rented by the hour to simulate")
    if pad_tpus and not any(backend.padded for backend in backends):
        note("no backend's `hardware` is a TPU, so nothing is padded")
    return Scenario(tuple(backends), settings, tenant_terms(config), config.scrape_interval, seed)


def _uninformed_prior(backend: BackendConfig) -> Profile:
    """The hardware's prior, unless that is the very truth that the router has to learn."""
    prior = prior_for(backend.hardware, backend.chips).profile
    return prior_for(None).profile if prior == backend.starting_profile else prior
