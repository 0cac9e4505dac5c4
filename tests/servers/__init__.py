"""Real servers for tests and benchmarks, each on a free loopback port."""
