"""Deciding for each visitor: a hierarchical regression of the reward on the context. No socket, thread or clock."""
