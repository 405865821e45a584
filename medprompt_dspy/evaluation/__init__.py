"""Scoring programs: runs, statistics, ablation and the report."""
