"""Sweeps on Ray. Nothing imports Ray until a cluster is opened."""
