"""attnswitch's own Triton kernels."""
