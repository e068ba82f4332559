"""One model server as seen from outside. Nothing here knows of tenants or the ledger."""
