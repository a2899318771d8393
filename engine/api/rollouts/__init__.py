"""Rollouts: a URL for one episode of an agent, whose calls are recorded as sequences of tokens to train on."""
