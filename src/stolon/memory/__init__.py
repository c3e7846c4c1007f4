"""Where tensors lie: plans for arenas, and the memory behind them."""
