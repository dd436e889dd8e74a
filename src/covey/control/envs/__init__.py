"""Environments behind one batched interface: Gymnasium's, MuJoCo robots, and the base class for JAX."""
