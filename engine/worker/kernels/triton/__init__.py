"""Every operation as Triton kernels.

Kernels read adapters, ranks and sequence bounds from tables, so that one CUDA graph serves any batch of its size. Each
sum has a fixed order, with no atomics and no split that depends on the batch: a row's bits depend on its own sequence
alone, whether it is trained, prefilled or decoded.

In the kernels, `real` masks the rows that are not padding, and `inside` masks the columns that lie within a tensor.
Small functions name the fields of the tables. They are inlined and cost nothing, whereas Triton checks each global
constant of a kernel at every launch.
"""
