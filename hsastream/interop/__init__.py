"""Other libraries: their tensors, their streams and their calls."""
