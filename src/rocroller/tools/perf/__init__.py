"""rrperf: runs suites of benchmarks, keeps their results, and compares them."""
