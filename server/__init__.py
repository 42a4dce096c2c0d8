"""The side that coordinates and stores. Never imports the agent."""
