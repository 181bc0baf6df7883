"""Optional terms on each query-key pair. Kernels call `hook`, launches call `terms`, and each term has a file."""
