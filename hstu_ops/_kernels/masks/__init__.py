"""Who sees whom: for each pair of rows, and for each pair of blocks."""
