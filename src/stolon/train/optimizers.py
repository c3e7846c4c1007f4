"""The optimizers, with PyTorch's arguments, defaults and arithmetic.

Each describes its update as ONNX nodes from `g`, `w` and its states to `new_w` and the new states. That is
compiled like any model, to one kernel. All that changes from step to step is a coefficient, and so an input.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeAlias

from stolon.core.errors import InputError
from stolon.train.checks import check_range

Schedule: TypeAlias = Callable[[int], float]  # from the number of updates so far to the learning rate

# A state that decays with no gradient would stay subnormal for ever, and x86 is very slow on those.
_FLUSH = (
    "{0}_size = Abs({0}_raw)  {0}_spent = Less({0}_size, tiny)  new_{0} = Where({0}_spent, zero, {0}_raw)"
)
_GRADIENT = "scaled = Mul(g, scale)  pull = Mul(w, coupled_decay)  d = Add(scaled, pull)"


@dataclass(frozen=True)
class Optimizer:
    lr: float | Schedule = 1e-3

    @property
    def states(self) -> tuple[str, ...]:
        """What it keeps for each weight."""
        raise NotImplementedError

    @property
    def nodes(self) -> str:
        raise NotImplementedError

    def coefficients(self, updates: int, scale: float) -> dict[str, float]:
        """For the update that follows that many others, on gradients that are multiplied by `scale`."""
        raise NotImplementedError

    def learning_rate(self, updates: int) -> float:
        rate = self.lr(updates) if callable(self.lr) else self.lr
        return check_range("lr" if rate is self.lr else f"the schedule's lr after {updates} updates", rate)


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False

    def __post_init__(self) -> None:
        for name in ("momentum", "dampening", "weight_decay", *(() if callable(self.lr) else ["lr"])):
            check_range(name, getattr(self, name))
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError("nesterov needs a momentum, and no dampening")

    @property
    def states(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    @property
    def nodes(self) -> str:
        if not self.momentum:
            return f"{_GRADIENT}  change = Mul(d, rate)  new_w = Sub(w, change)"
        ahead = "push = Mul(new_velocity, momentum)  direction = Add(d, push)"
        return f"""{_GRADIENT}
            kept = Mul(velocity, momentum)  added = Mul(d, intake)  velocity_raw = Add(kept, added)
            {_FLUSH.format("velocity")}  {ahead if self.nesterov else "direction = Identity(new_velocity)"}
            change = Mul(direction, rate)  new_w = Sub(w, change)"""

    def coefficients(self, updates: int, scale: float) -> dict[str, float]:
        return {
            "scale": -scale if self.maximize else scale,
            "coupled_decay": self.weight_decay,
            "momentum": self.momentum,
            "intake": 1 - self.dampening if updates else 1,
            "rate": self.learning_rate(updates),
        }


@dataclass(frozen=True)
class Adam(Optimizer):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False

    _decouples_decay: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name in ("eps", "weight_decay", *(() if callable(self.lr) else ["lr"])):
            check_range(name, getattr(self, name))
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise InputError(f"betas must be two numbers, not {self.betas!r}")
        for beta in self.betas:
            check_range("a beta", beta, below=1)

    @property
    def states(self) -> tuple[str, ...]:
        return ("mean", "square", "peak") if self.amsgrad else ("mean", "square")

    @property
    def nodes(self) -> str:
        root = (
            "new_peak = Max(peak, new_square)  root = Sqrt(new_peak)"
            if self.amsgrad
            else "root = Sqrt(new_square)"
        )
        return f"""{_GRADIENT}
            gap = Sub(d, mean)  shift = Mul(gap, intake1)  mean_raw = Add(mean, shift)
            {_FLUSH.format("mean")}
            kept = Mul(square, beta2)  part = Mul(d, intake2)  added = Mul(part, d)
            square_raw = Add(kept, added)  {_FLUSH.format("square")}
            {root}  unbiased = Mul(root, correction)  divisor = Add(unbiased, eps)
            direction = Div(new_mean, divisor)  change = Mul(direction, rate)
            shrunk = Mul(w, shrinkage)  new_w = Sub(shrunk, change)"""

    def coefficients(self, updates: int, scale: float) -> dict[str, float]:
        (beta1, beta2), rate = self.betas, self.learning_rate(updates)
        return {
            "scale": -scale if self.maximize else scale,
            "coupled_decay": 0 if self._decouples_decay else self.weight_decay,
            "shrinkage": 1 - rate * self.weight_decay if self._decouples_decay else 1,
            "intake1": 1 - beta1,
            "beta2": beta2,
            "intake2": 1 - beta2,
            "correction": (1 - beta2 ** (updates + 1)) ** -0.5,
            "eps": self.eps,
            "rate": rate / (1 - beta1 ** (updates + 1)),
        }


@dataclass(frozen=True)
class AdamW(Adam):
    weight_decay: float = 1e-2

    _decouples_decay: ClassVar[bool] = True
