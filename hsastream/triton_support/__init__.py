"""Triton functions as kernels. The package is not `triton`, since `hs.triton` is a function."""
