"""The memory limit: who may use how much of it, and what is moved out of memory to keep it."""
