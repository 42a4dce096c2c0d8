"""What both ends of live traffic share: the model, tokens and deduplication."""
