"""The checks. Each returns a summary of what it saw, or raises."""
