"""From run folders to comparisons, and to one page. Nothing that a run names is imported."""
