"""Speed, memory and quality, each beside its peers. See docs/benchmarks.md."""
