"""Population based training, which searches a learner's settings while it trains."""
