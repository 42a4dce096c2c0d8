"""Finding the best arms with few pulls: what the rewards say, which pulls come next, and when to stop."""

from brigand.common.algorithms.search.rounds import SimulatedSearch as SimulatedSearch
