"""What the portable and the Hopper kernels share. Jit helpers here take index tensors and make none."""
