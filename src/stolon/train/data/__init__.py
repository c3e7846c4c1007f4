"""What a trainer reads: batches of arrays, and a language model's texts."""
