"""`/v1/models`: the backends' lists merged, as far as the caller may use them."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request

from gateway.dialects.errors import ApiError, quoted
from gateway.relay.models import usable_models, usable_replicas
from gateway.service import Service
from gateway.tenants.directory import Tenant, presented_keys

_LATEST_TIME_S = 2**33


def model_routes(service: Service) -> APIRouter:
    router = APIRouter()
    dispatcher = service.fleet.dispatcher

    def caller(request: Request) -> Tenant:
        return service.relay.tenants.authenticate(presented_keys(request.scope["headers"]))

    def describe(name: str, model: str, tenant: Tenant, request: Request) -> dict[str, Any]:
        replicas = usable_replicas(model, tenant, dispatcher)
        served = service.fleet.backends[replicas[0]].models[model]
        created_s = min(served.created or 0, _LATEST_TIME_S)
        if "anthropic-version" in request.headers:
            created_at = datetime.fromtimestamp(created_s, UTC).isoformat()
            return {"type": "model", "id": name, "display_name": name, "created_at": created_at}
        return {
            "id": name,
            "object": "model",
            "created": created_s,
            "owned_by": served.owned_by or "farebox",
            "parent": served.parent,
            "max_model_len": max(replica.context_by_model[model] or 0 for replica in replicas) or None,
        }

    @router.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        tenant = caller(request)
        models = usable_models(tenant, dispatcher, service.config)
        data = [describe(name, model, tenant, request) for name, model in models.items()]
        if "anthropic-version" not in request.headers:
            return {"object": "list", "data": data}
        first_id, last_id = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return {"data": data, "has_more": False, "first_id": first_id, "last_id": last_id}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str, request: Request) -> dict[str, Any]:
        tenant = caller(request)
        model = usable_models(tenant, dispatcher, service.config).get(name)
        if model is None:
            raise ApiError(404, "model_not_found", f"The model {quoted(name)} does not exist.", "model")
        return describe(name, model, tenant, request)

    return router
