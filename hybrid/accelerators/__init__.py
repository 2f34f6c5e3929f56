"""Finding GPUs, setting up JAX and torch for them, and checking a tuned path against the plain one."""
