"""How kernels are launched, and what a device offers them."""
