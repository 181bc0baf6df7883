"""The paged KV cache, and the calls that run a stack on it. Import its names from `hstu_ops`."""
