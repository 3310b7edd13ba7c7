"""Speed and memory measurements. docs/benchmarks.md gives the method and the figures."""
