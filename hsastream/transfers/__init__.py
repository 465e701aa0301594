"""Copies and fills, eager or bound, and the staging of NumPy arrays."""
