"""Model names as a tenant sees them: what the backends serve, plus aliases, less what it may not use."""

from gateway.dialects.errors import ApiError, bad_request, quoted, retry_after
from gateway.tenants.directory import Tenant
from policies.dispatcher import Dispatcher
from policies.eligibility import (
    BARRED_BY_RULE,
    HOSTED_NOT_ALLOWED,
    PINNED_ELSEWHERE,
    PassedOver,
    is_permitted,
)
from policies.job import Job
from policies.replica import Replica
from policies.rules import Alias, Rulebook

_MAX_NAMES_IN_MESSAGE = 20
_TENANT_S_LIMITS = {PINNED_ELSEWHERE, HOSTED_NOT_ALLOWED}


def usable_replicas(models: tuple[str, ...], tenant: Tenant, dispatcher: Dispatcher) -> dict[Replica, str]:
    """Each with the model that it would answer with."""
    return {
        replica: model
        for replica, model in dispatcher.pool(models).model_of.items()
        if is_permitted(replica, tenant.terms, dispatcher.has_rented)
    }


def usable_models(tenant: Tenant, dispatcher: Dispatcher, rulebook: Rulebook) -> dict[str, tuple[str, ...]]:
    """Each name that the tenant can ask for, with the served models that it means."""
    names: dict[str, tuple[str, ...]] = {model: (model,) for model in dispatcher.models}
    names |= {name: alias.models for name, alias in rulebook.aliases.items()}
    names = {name: allowed_models(name, names[name], tenant) for name in sorted(names)}
    return {name: models for name, models in names.items() if usable_replicas(models, tenant, dispatcher)}


def allowed_models(name: str, models: tuple[str, ...], tenant: Tenant) -> tuple[str, ...]:
    """Of the models that a name means: all if the tenant's list has the name, else those that it has."""
    if tenant.models is None or name in tenant.models:
        return models
    return tuple(model for model in models if model in tenant.models)


def resolve_model(
    asked: str | None, tenant: Tenant, dispatcher: Dispatcher, rulebook: Rulebook
) -> str | Alias:
    """A served model, or an alias of at least one."""
    if asked:
        alias = rulebook.aliases.get(asked)
        if not allowed_models(asked, alias.models if alias else (asked,), tenant):
            # The same whether or not it exists: a model may be another tenant's.
            choices = _choices(usable_models(tenant, dispatcher, rulebook))
            message = f"This key may not use the model {quoted(asked)}. {choices}"
            raise ApiError(403, "model_not_allowed", message, "model")
        if alias is None:
            if asked in dispatcher.models:
                return asked
        elif not dispatcher.models.keys().isdisjoint(alias.models):
            return alias
    if not dispatcher.models:
        raise ApiError(503, "no_backend", "No backend has answered the gateway yet.", headers=retry_after(2))
    usable = usable_models(tenant, dispatcher, rulebook)
    if not asked:
        served = {model for models in usable.values() for model in models if model in dispatcher.models}
        if len(served) == 1:
            return served.pop()  # as vLLM does
    choices = _choices(usable)
    if dispatcher.has_unlisted:
        choices += " A backend has not answered yet, and may serve more."
    if not asked:
        raise bad_request("missing_required_parameter", f"`model` is required. {choices}", "model")
    raise ApiError(404, "model_not_found", f"The model {quoted(asked)} does not exist. {choices}", "model")


def _choices(usable: dict[str, tuple[str, ...]]) -> str:
    return f"Available: {', '.join(list(usable)[:_MAX_NAMES_IN_MESSAGE]) or 'none'}."


def no_backend_error(job: Job, passed_over: PassedOver, unlisted_backends: list[str]) -> ApiError:
    """A 4xx if waiting would not help. A backend that has not listed its models yet might serve these."""
    reasons = {reason for _, reason in passed_over}
    names, because = " or ".join(map(quoted, job.models)), "; ".join(sorted(reasons))
    if reasons and reasons <= _TENANT_S_LIMITS:
        return ApiError(
            403, "model_not_allowed", f"This key may not use the model {names}: {because}.", "model"
        )
    if (
        reasons
        and reasons <= {BARRED_BY_RULE, *_TENANT_S_LIMITS}
        and job.barred.issuperset(unlisted_backends)
    ):
        message = (
            f"The gateway's `rules` bar this request from every backend of {names} that this key may use. "
            "Change the request, or ask the gateway's operator."
        )
        return bad_request("barred_by_rule", message)
    message = f"No backend can serve {names} now: {because or 'none lists it'}."
    return ApiError(503, "no_backend", message, headers=retry_after(2))
