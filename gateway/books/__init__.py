"""What an operator does to the ledger: correcting a price, closing a month, and dropping old requests."""
