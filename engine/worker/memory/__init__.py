"""The device's memory: the plan, the memory budget, the KV cache, recurrent states and image features."""
