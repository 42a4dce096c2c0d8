"""What agents and servers both need: posteriors, rules, the spec, errors and channels."""
