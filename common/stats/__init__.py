"""Evidence, posteriors, reward models and priors: the statistics that every algorithm shares."""
