"""Reading queries, however they were saved."""
