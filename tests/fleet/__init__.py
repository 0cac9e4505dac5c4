"""Tests of the fleet, and the server that they and the benchmark start."""
