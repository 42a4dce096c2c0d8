"""Real calls under any algorithm: leased to agents, stored as they end, and paused in an outage."""
