"""Known structures as AlphaFold2's templates: reading them, and matching them to a query's chains."""
