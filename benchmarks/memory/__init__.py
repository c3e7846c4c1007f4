"""How much memory a run needs, and what a limit costs."""
