"""What every backend's compiler shares: options, headers, the cache, and C++ types and names."""
