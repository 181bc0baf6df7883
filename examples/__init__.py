"""Examples of hstu_ops. Run `python -m examples.next_item --help`."""
