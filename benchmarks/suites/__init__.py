"""Each module is a suite. Its `rows()` yields `benchmarks.harness.Row`s."""
