"""Keep CPUs and accelerators busy at the same time."""
