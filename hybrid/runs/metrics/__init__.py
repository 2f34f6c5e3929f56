"""What a run's events add up to: its history, its curves and its bottleneck."""
