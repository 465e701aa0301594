"""AMD's binary formats, as pure functions that need no device."""
