"""Orders work and hands it to a backend. It is all plain calls, and knows no event loop."""
