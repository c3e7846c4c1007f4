"""The optimizers, with PyTorch's arguments, defaults and arithmetic.

Each is one function over `Value`s, which is traced and compiled to one kernel.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self, TypeAlias

from stolon.core.dtypes import F32
from stolon.core.errors import InputError
from stolon.ir import ops
from stolon.ir.graph import Builder, Value
from stolon.train.checks import check_globs, check_range
from stolon.train.model.names import is_matched, listed
from stolon.train.state import ACCUMULATED, GRADIENTS, STATISTICS, SUMS, WEIGHTS

Schedule: TypeAlias = Callable[[int], float]  # from the number of updates so far to the learning rate
Coefficient: TypeAlias = float | Callable[[int, float], float]  # of that number, and of the learning rate

# A state that decays with no gradient would stay subnormal for ever, and x86 is very slow on those.
SMALLEST_STATE = 1e-36


class OptimizerState(dict[str, Value]):
    """What an optimizer keeps for each weight, under names of its choice. Each starts at 0."""

    def __init__(self, read: Callable[[str], Value]) -> None:
        self._read = read

    def __missing__(self, name: str) -> Value:
        return self.setdefault(name, self._read(name))

    def __setitem__(self, name: str, value: Value) -> None:
        super().__setitem__(name, ops.where(abs(value) < SMALLEST_STATE, 0, value))


Scalar: TypeAlias = Callable[[Coefficient], Value]


@dataclass(frozen=True)
class Optimizer:
    """Each of `groups` is a dict: globs under "params", and the options in which those weights differ."""

    lr: float | Schedule = 1e-3
    maximize: bool = field(default=False, kw_only=True)
    groups: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        for name in (*(x.name for x in fields(self) if x.type is float), *["lr"] * (not callable(self.lr))):
            check_range(name, getattr(self, name))
        if not (isinstance(self.groups, list | tuple) and all(isinstance(x, Mapping) for x in self.groups)):
            raise InputError(
                f'groups is a list of dicts such as {{"params": ["*.bias"], "lr": 0.1}}, not {self.groups!r}'
            )
        groups = (
            x | {"params": check_globs("a group's params", x.get("params"))} for x in map(dict, self.groups)
        )
        object.__setattr__(self, "groups", tuple(groups))
        for group in self.groups:
            self._for_group(group)

    def divided(self, weights: Mapping[str, Sequence[str]]) -> list[tuple[Self, list[str]]]:
        """Each group's optimizer and weights, after those in no group. A weight comes with all its names."""
        homes: dict[str, int] = {}
        for number, group in enumerate(self.groups, 1):
            for glob in group["params"]:
                if not (found := [weight for weight, names in weights.items() if is_matched(names, glob)]):
                    known = listed(names[1] for names in weights.values())
                    raise InputError(f"groups: {glob!r} matches no weight that is trained. Those are {known}")
                if twice := [weight for weight in found if homes.setdefault(weight, number) != number]:
                    raise InputError(
                        f"groups: {twice[0]!r} is in group {homes[twice[0]]} and in group {number}"
                    )
        members = [[x for x in weights if homes.get(x, 0) == n] for n in range(len(self.groups) + 1)]
        optimizers = map(self._for_group, ({}, *self.groups))
        return [(optimizer, own) for optimizer, own in zip(optimizers, members, strict=True) if own]

    def _for_group(self, group: Mapping[str, Any]) -> Self:
        options = {name: x for name, x in group.items() if name != "params"}
        known = [x.name for x in fields(self) if x.name != "groups"]
        if unknown := [name for name in options if name not in known]:
            raise InputError(
                f"a group has the option {unknown[0]!r}, but {type(self).__name__} has only {known}"
            )
        return replace(self, groups=(), **options)

    def update(self, w: Value, g: Value, state: OptimizerState, scalar: Scalar) -> Value:
        """The new weights, element by element. `g` is the gradient, after any clipping and `maximize`.

        `scalar(x)` is a number that Python works out for each update, so a change in it compiles nothing.
        """
        raise NotImplementedError

    def needs(self) -> tuple[list[str], list[Coefficient]]:
        """The states that `update` keeps and the scalars that it asks for, as a trial of it shows."""
        x, coefficients = Builder().input(F32, (1,)), []

        def scalar(coefficient: Coefficient) -> Value:
            coefficients.append(coefficient)
            return x

        self.update(x, x, state := OptimizerState(lambda _: x), scalar)
        if taken := {WEIGHTS, GRADIENTS, ACCUMULATED, SUMS, STATISTICS}.intersection(state):
            raise InputError(f"an optimizer's state cannot be named {min(taken)!r}, as the trainer's own is")
        return list(state), coefficients

    def learning_rate(self, updates: int) -> float:
        rate = self.lr(updates) if callable(self.lr) else self.lr
        return check_range("lr" if rate is self.lr else f"the schedule's lr after {updates} updates", rate)


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("nesterov needs a momentum, and no dampening")

    def update(self, w: Value, g: Value, state: OptimizerState, scalar: Scalar) -> Value:
        g = g + w * scalar(self.weight_decay)
        if self.momentum:
            momentum, intake = scalar(self.momentum), scalar(lambda n, _: 1 - self.dampening if n else 1)
            state["velocity"] = state["velocity"] * momentum + g * intake
            g = g + state["velocity"] * momentum if self.nesterov else state["velocity"]
        return w - g * scalar(lambda _, lr: lr)


@dataclass(frozen=True)
class Adam(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False

    _decouples_decay: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            check_range("a beta", beta, below=1)

    def update(self, w: Value, g: Value, state: OptimizerState, scalar: Scalar) -> Value:
        beta1, beta2 = self.betas
        coupled, decoupled = (0, self.weight_decay) if self._decouples_decay else (self.weight_decay, 0)
        g = g + w * scalar(coupled)
        state["mean"] += (g - state["mean"]) * scalar(1 - beta1)
        state["square"] = state["square"] * scalar(beta2) + g * scalar(1 - beta2) * g
        if self.amsgrad:
            state["peak"] = ops.maximum(state["peak"], state["square"])
        root = ops.sqrt(state["peak" if self.amsgrad else "square"])
        divisor = root * scalar(lambda n, _: (1 - beta2 ** (n + 1)) ** -0.5) + scalar(self.eps)
        change = state["mean"] / divisor * scalar(lambda n, lr: lr / (1 - beta1 ** (n + 1)))
        return w * scalar(lambda _, lr: 1 - lr * decoupled) - change


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float = 1e-2

    _decouples_decay: ClassVar[bool] = True
