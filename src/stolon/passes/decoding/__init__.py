"""Turns the graph of a language model into one that suits generation."""
