"""Files and benchmarks as DSPy examples."""
