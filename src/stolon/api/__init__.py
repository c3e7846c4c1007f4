"""What users call: loading, running and describing models."""
