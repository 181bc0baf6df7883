"""Every use of PyTorch's and Triton's private or unstable APIs, each with its reason. Check these on a new release."""
