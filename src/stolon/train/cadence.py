"""When a callback that acts every so many steps is due."""

from stolon.train.checks import check_whole


class Cadence:
    """Callbacks may come only every few steps, so this looks for a multiple that was crossed."""

    def __init__(self, name: str, every: int) -> None:
        self.every, self._seen = check_whole(name, every, 1), 0

    def start(self, steps: int) -> None:
        self._seen = steps

    def is_due(self, steps: int) -> bool:
        before, self._seen = self._seen, steps
        return steps // self.every > before // self.every
