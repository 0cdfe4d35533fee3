"""The chunked algorithms in `jax.numpy`, for any device. JAX differentiates them."""
