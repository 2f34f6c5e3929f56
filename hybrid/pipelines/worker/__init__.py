"""The code that runs in a worker, and what the driver sends it."""
