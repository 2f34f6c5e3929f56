"""Finding homologs in local databases."""
