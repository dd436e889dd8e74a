"""Reinforcement learning: pure learners, and the trainer that feeds them."""
