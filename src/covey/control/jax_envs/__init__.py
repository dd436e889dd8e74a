"""Environments that are JAX functions: classic control, MJX and MuJoCo Playground."""
