"""Bounds on a model, far above real ones, so that a damaged or hostile file is refused quickly."""

MOST_NODES = 1_000_000  # with subgraphs, and with every call of a function expanded
MOST_NESTING = 32  # subgraphs and function calls, one inside another
MOST_AXES = 32
MOST_ELEMENTS = 1 << 40  # of one tensor

# Folding may compute this much in all, and so many bytes more for each byte of the model's own constants.
MOST_FOLDED_BYTES = 1 << 30
FOLDED_BYTES_PER_BYTE = 64
