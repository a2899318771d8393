"""Simulates replicas of Qwen3.5-9B on H100s, to show how the server scales where there is no node to measure.

The server is the real one, and so is each worker: its scheduler, its prefix cache and its dealings with other replicas
all run, on a model with a few narrow layers. Only the arithmetic is left out. A pass instead keeps a simulated device
busy for as long as it would keep an H100.
"""

# The server passes `--link-speed` on to its workers in this variable.
LINK_SPEED_VARIABLE = "SIMULATED_LINK_GB_A_SECOND"
