"""The draft model, which needs no AlphaFold parameters."""
