"""What a model's call does around a run: executors, feeds, outputs, streams and the data queue."""
