"""What is minimised: the built-in losses, and NumPy functions that are traced."""
