"""Writing a grammar for the sampler, and seeing that it is safe to compile."""
