"""A loss over many batches, as if they were one."""

import math
from collections.abc import Iterable

import numpy as np

from stolon.core.dtypes import Array
from stolon.core.errors import InputError
from stolon.train.problem import Batch
from stolon.train.stepper import Stepper


def sum_over(stepper: Stepper, batches: Iterable[Batch]) -> Array:
    """The loss's total and its terms, and then a classifier's right answers and all that were judged."""
    sums = np.zeros(4)
    for batch in batches:
        fed = stepper.reader.read(batch)
        (own,) = stepper.infer(fed._replace(form=fed.form.in_inference)).values()
        sums += own * stepper.reader.multiple(fed) if stepper.reader.count(fed) else 0
    return sums


def scores_of(sums: Array) -> dict[str, float]:
    total, terms, right, judged = sums.tolist()
    if not (terms or judged):
        raise InputError(
            "there is nothing to evaluate: there are no batches, or all their targets are ignored"
        )
    return {"loss": total / terms if terms else math.nan} | ({"accuracy": right / judged} if judged else {})
