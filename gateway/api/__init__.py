"""Every route that is not relayed."""
