"""Finds bugs in kernels as they run. The detector itself is `native/cpu/detector.h`."""
