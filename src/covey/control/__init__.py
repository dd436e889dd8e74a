"""Control tasks: environments, policies, rollouts on the host or a device, and the ES trainer."""
