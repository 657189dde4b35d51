"""The benchmarks. `make bench` runs them all and writes `nbs/benchmarks.md`."""
