"""Control: environments, policies, episodes and their ES trainer."""
