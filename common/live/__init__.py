"""What both ends of live traffic share: the model, tokens and deduplication."""

# The chance of being the best from which an arm is a clear winner.
CLEAR_WINNER = 0.95
