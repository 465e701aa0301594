"""The C parts: `_core` writes packets, and one extension for each backend consumes them."""
