"""Evolution and RL together, composed from strategies, learners and rollouts."""
