"""AMD's wire protocols, by which a kernel asks things of the host."""
