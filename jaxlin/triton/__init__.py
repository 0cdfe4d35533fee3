"""The Triton kernels as JAX functions. Importing a module here needs Triton, which exists only on Linux."""
