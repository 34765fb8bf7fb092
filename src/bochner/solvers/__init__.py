"""The small solves behind the kernel models: ridge regression, eigenproblems, and choosing their parameters."""
