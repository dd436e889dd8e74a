import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compiles():
    """These tests compile many small programs, and run each briefly."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
