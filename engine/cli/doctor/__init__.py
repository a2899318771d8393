"""The checks of `warmloop doctor`, which report what this machine has and what a model would get on it."""
