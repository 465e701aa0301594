"""Binary formats, parameter types and launch geometry: pure functions that need no device."""
