"""Model names as a tenant sees them: what the backends serve, plus aliases, less what it may not use."""

from gateway.config.schema import Config
from gateway.dialects.errors import ApiError, bad_request, quoted, retry_after
from gateway.tenants.directory import Tenant
from policies.dispatcher import Dispatcher
from policies.eligibility import HOSTED_NOT_ALLOWED, PINNED_ELSEWHERE, PassedOver, is_permitted
from policies.replica import Replica

_MAX_NAMES_IN_MESSAGE = 20


def usable_replicas(model: str, tenant: Tenant, dispatcher: Dispatcher) -> list[Replica]:
    pool = dispatcher.pools.get(model)
    return [
        replica
        for replica in (pool.replicas if pool else ())
        if is_permitted(replica, tenant.pinned_to, tenant.allow_hosted, dispatcher.has_rented)
    ]


def usable_models(tenant: Tenant, dispatcher: Dispatcher, config: Config) -> dict[str, str]:
    """Each name that the tenant can ask for, with the served model that it means."""
    served = {model: model for model in dispatcher.pools}
    return {
        name: model
        for name, model in sorted({**served, **config.aliases}.items())
        if usable_replicas(model, tenant, dispatcher)
    }


def resolve_model(asked: str | None, tenant: Tenant, dispatcher: Dispatcher, config: Config) -> str:
    if asked and (model := config.aliases.get(asked, asked)) in dispatcher.pools:
        return model
    if not dispatcher.pools:
        raise ApiError(503, "no_backend", "No backend has answered the gateway yet.", headers=retry_after(2))
    usable = usable_models(tenant, dispatcher, config)
    if not asked and len(set(usable.values())) == 1:
        return next(iter(usable.values()))  # as vLLM does
    choices = f"Available: {', '.join(list(usable)[:_MAX_NAMES_IN_MESSAGE]) or 'none'}."
    if dispatcher.has_unlisted:
        choices += " A backend has not answered yet, and may serve more."
    if not asked:
        raise bad_request("missing_required_parameter", f"`model` is required. {choices}", "model")
    raise ApiError(404, "model_not_found", f"The model {quoted(asked)} does not exist. {choices}", "model")


def no_backend_error(model: str, passed_over: PassedOver) -> ApiError:
    reasons = sorted({reason for _, reason in passed_over})
    if reasons and set(reasons) <= {PINNED_ELSEWHERE, HOSTED_NOT_ALLOWED}:
        message = f"This key may not use the model {quoted(model)}: {'; '.join(reasons)}."
        return ApiError(403, "model_not_allowed", message, "model")
    message = f"No backend can serve {quoted(model)} now: {'; '.join(reasons) or 'it has been removed'}."
    return ApiError(503, "no_backend", message, headers=retry_after(2))
