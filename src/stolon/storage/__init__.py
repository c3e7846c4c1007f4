"""A model's files, and large arrays that are worked on without being held in memory."""
