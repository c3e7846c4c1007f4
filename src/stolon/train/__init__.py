"""Training: the trainer, its optimizers, and what it calls between steps."""
