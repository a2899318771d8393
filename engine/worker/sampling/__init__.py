"""The built-in sampler, which generates tokens by continuous batching. Start reading at `sampler.py`."""
