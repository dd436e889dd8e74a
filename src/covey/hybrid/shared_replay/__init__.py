"""ERL and CEM-RL, in which a population and an off-policy learner share one replay buffer."""
