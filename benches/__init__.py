"""runner's benchmarks. From the repository root: `python -m benches --help`."""
