"""The direct call: a kernel as an operation of the library that its tensors come from."""
