"""What a kernel computes: terms whose leaves read memory through strides."""
