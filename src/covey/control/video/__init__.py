"""Recording a video of a policy, without a display."""
