"""Benchmarks of hstu_ops. Run `python -m bench --help`."""
