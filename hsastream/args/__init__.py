"""What a kernel takes: its parameter table, its geometry, and the wording of refusals."""
