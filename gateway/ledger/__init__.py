"""The ledger: facts are journalled, stored, and settled into costs that add up to the rent."""
