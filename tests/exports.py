"""Playing an exported policy as a user does, with nothing of Covey but the environment."""

import numpy as np
import onnxruntime

import covey


def session_of(run):
    covey.export(run, run.parent / "policy.onnx")
    return onnxruntime.InferenceSession(run.parent / "policy.onnx")


def mean_reward(run, episodes):
    """Play the evaluation's episodes, and check each action and state against those of the loaded policy."""
    session, policy, env, total = session_of(run), covey.load(run), covey.make(run), 0.0
    widths = {one.name: one.shape[-1] for one in session.get_inputs()}
    for seed in range(episodes):
        (observation, info), over, own = env.reset(seed=seed), False, None
        feed = {"state": np.zeros((1, widths["state"]), np.float32)} if "state" in widths else {}
        while not over:
            mask = None
            if "action_mask" in widths:
                mask = info["action_mask"] if info else env.get_wrapper_attr("action_masks")()
                feed["action_mask"] = np.array([mask], bool)
            (action,), *state = session.run(None, feed | {"observation": np.float32([observation])})
            expected, own = policy.act_with_state(observation, own, mask=mask)
            np.testing.assert_allclose(action, expected, atol=1e-4)
            if state:
                np.testing.assert_allclose((state[0])[0], own, atol=1e-4)
                feed["state"] = state[0]
            observation, reward, terminated, truncated, info = env.step(action)
            total, over = total + reward, terminated or truncated
    return total / episodes
