"""Scripts that reproduce the paper's tables and the figures in docs/. Run them as `python -m evals.NAME`."""
