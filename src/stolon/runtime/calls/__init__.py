"""What a call of a local model does around a run: feeds, outputs, streams and the data queue."""
