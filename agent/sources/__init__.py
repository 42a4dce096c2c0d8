"""Where rewards come from: a simulation, or the user's function."""
