"""Running the scheduler's decisions for real: on Ray actors, in local children, or in this process."""
