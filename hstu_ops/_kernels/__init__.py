"""The implementations of a call. `dispatch` runs one, and loads the kernels only when a call needs them."""
