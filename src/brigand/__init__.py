"""Thompson sampling for a fleet: every machine decides locally, and all learn as one."""
