"""`brigand.Agent`, which decides on live traffic."""
