"""Who holds the device's memory: the plan, the memory budget and the sampler's cache."""
