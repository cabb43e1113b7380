"""The operations that layers are built from.

Each operation is one function here and, if it has several implementations, takes a `Backend` that
selects `torch_kernels` or `numba_kernels`. The latter is imported on first use.
`inference` holds the CPU implementations that need fixed weights.
"""
