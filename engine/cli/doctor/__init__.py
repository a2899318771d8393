"""`warmloop doctor`: what this machine has, and what a model would get on it."""
