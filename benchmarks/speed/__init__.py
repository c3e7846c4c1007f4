"""How fast inference, start-up and compilation are."""
