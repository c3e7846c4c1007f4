"""The commands that run a language model."""
