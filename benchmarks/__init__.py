"""Benchmarks. Each module in `suite` is one: it has a docstring and a function `run(bench)`."""
