"""Training beside PyTorch, which these need."""
