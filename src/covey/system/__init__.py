"""The operating system: processes, signals, files, memory and time. Nothing here knows about training."""
