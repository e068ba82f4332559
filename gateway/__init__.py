"""The service: API dialects, the request path, tenants, the ledger and telemetry."""
