"""A trainer's programs. All of them read the weights where the trainer keeps them."""

from stolon.loading.linking import link
from stolon.loading.programs import Programs
from stolon.runtime.calls.local import LocalExecutor
from stolon.runtime.executor.resources import SharedResources
from stolon.train.data.batches import BatchForm


class Runners(dict[BatchForm, LocalExecutor]):
    """Each is compiled when it is first needed."""

    def __init__(self, programs: Programs, shared: SharedResources, fallback: bool, weights: int) -> None:
        self._programs, self._shared, self._fallback, self._weights = programs, shared, fallback, weights

    def __missing__(self, form: BatchForm) -> LocalExecutor:
        objective, programs = form.objective, self._programs
        first = len(objective.inputs) - len(objective.parameters)
        gradients_at, weights_at = (
            range(1, 1 + self._weights * objective.trains),
            range(first, first + self._weights),
        )
        executor = link(
            programs.of_objective(objective),
            programs.name,
            self._shared,
            self._fallback,
            gradients_at,
            weights_at,
        )
        return self.setdefault(form, executor)
