"""The calls that run programs over questions, each with its result."""
