"""Who holds the device's memory: the plan, the ledger and the sampler's cache."""
