"""What every method shares: the loop, the run folder, signals and progress."""
