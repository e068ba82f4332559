"""The ledger's reports over HTTP. They are read in a thread, as the writer last stored them.

`gateway.reports` is imported on first use, in that thread, to keep SQLAlchemy out of start-up.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec.json import encode

from gateway.api.access import reader_tenant
from gateway.dialects.errors import ApiError, quoted
from gateway.service import Service

_MAX_READS_AT_ONCE = 2


def ledger_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/farebox")
    readers = asyncio.Semaphore(_MAX_READS_AT_ONCE)
    data_dir = service.config.data_dir

    async def respond(read: Callable[[], Any]) -> Response:
        async with readers:
            return Response(await asyncio.to_thread(lambda: encode(read())), media_type="application/json")

    def confined(request: Request, asked: str | None) -> str | None:
        own = reader_tenant(service, request)
        if own is not None and asked not in (None, own):
            raise ApiError(403, "forbidden", "A tenant's key reads only that tenant's data.")
        return own or asked

    @router.get("/report")
    async def report(
        request: Request,
        by: str = "tenant",
        month: str | None = None,
        since: str | None = None,
        until: str | None = None,
        tz: str | None = None,
        tenant: str | None = None,
    ) -> Response:
        tenant = confined(request, tenant)

        def read() -> dict[str, Any]:
            from gateway.reports import parse_period, spend_report

            period = parse_period(month=month, since=since, until=until, tz=tz)
            return spend_report(data_dir, by=by, period=period, tenant=tenant, refresh=False)

        return await respond(read)

    @router.get("/requests")
    async def requests(
        request: Request,
        month: str | None = None,
        since: str | None = None,
        until: str | None = None,
        tz: str | None = None,
        tenant: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Response:
        tenant = confined(request, tenant)

        def read() -> dict[str, Any]:
            from gateway.reports import parse_period, request_page

            period = parse_period(month=month, since=since, until=until, tz=tz)
            return request_page(
                data_dir, period=period, tenant=tenant, limit=limit, cursor=cursor, refresh=False
            )

        return await respond(read)

    @router.get("/requests/{request_id}")
    async def explanation(request: Request, request_id: str) -> Response:
        tenant = reader_tenant(service, request)

        def read() -> dict[str, Any]:
            from gateway.reports import explain_request

            found = explain_request(data_dir, request_id, tenant=tenant, refresh=False)
            if found is None:
                raise ApiError(404, "request_not_found", f"The ledger has no request {quoted(request_id)}.")
            return found

        return await respond(read)

    return router
