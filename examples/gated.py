"""A network of your own: one gated layer, normalised, beside a linear path.

Train it with `covey train task.name=gym:CartPole-v1 model.network=examples/gated.py:Gated budget.steps=20`.
"""

import numpy as np


class Gated:
    def __init__(self, inputs, outputs, width=16):  # model.args gives any more arguments
        self.inputs, self.outputs, self.width = inputs, outputs, width

    def init(self, rng):
        """The first weights, as NumPy arrays."""
        return {
            "value": rng.normal(0, self.inputs**-0.5, (self.inputs, self.width)),
            "gate": rng.normal(0, self.inputs**-0.5, (self.inputs, self.width)),
            "out": np.zeros((self.width, self.outputs)),
            "skip": np.zeros((self.inputs, self.outputs)),
            "bias": np.zeros(self.outputs),
        }

    def __call__(self, weights, x):
        """Outputs [batch, outputs] for x [batch, inputs]. The arrays may be of any library, so use xp."""
        xp = x.__array_namespace__()
        hidden = (x @ weights["value"]) * (1 + xp.tanh(x @ weights["gate"]))
        hidden = hidden / xp.sqrt(xp.mean(hidden * hidden, axis=1, keepdims=True) + 1)
        return hidden @ weights["out"] + x @ weights["skip"] + weights["bias"]
