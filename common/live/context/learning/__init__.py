"""The statistics of contexts: columns, a regression on them, its changes, and the policy that follows."""
