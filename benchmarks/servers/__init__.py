"""Servers on loopback, for the benchmarks and the tests."""
