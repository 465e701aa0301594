"""Orders work and feeds it to the rings. All of it runs on the event loop's thread."""
