"""The interface that the host and device backends share, and the types of their results."""
