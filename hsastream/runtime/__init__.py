"""Joins a device's engine to an event loop: its life, its waits and its hooks."""
