"""Tasks: batches of environments. `catalogue.find_task` finds one by name."""
