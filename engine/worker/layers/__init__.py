"""The native backend's layers, which run on packed batches.

Each layer declares the state that it keeps between tokens, and the size of the activations that it saves for a backward
pass. `assembly.py` builds them from transformers' modules.
"""
