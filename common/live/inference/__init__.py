"""What the traffic says about each arm now, when arms change, all rates swing together and visitors differ."""
