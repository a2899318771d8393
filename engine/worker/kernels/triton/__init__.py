"""Every operation on Triton kernels.

Kernels read tenants, ranks and sequence bounds from tables, so that one CUDA graph serves any batch of its size.
Each sum has a fixed order, with no atomics and no split that depends on the batch: a row's bits depend on its own
sequence alone, whether it is trained, prefilled or decoded.
"""
