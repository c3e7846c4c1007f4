"""`stolon train`."""

import math
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

import typer

import stolon
from stolon.cli.dataset import DEFAULT_BATCH_SIZE, ShuffledBatches, read_dataset
from stolon.cli.options import LoadOptions, Source, with_load_options
from stolon.cli.overwrites import check_outputs
from stolon.cli.terminal import note
from stolon.core.errors import InputError


@with_load_options
def train_model(
    source: Source,
    data: Annotated[
        Path, typer.Argument(metavar="DATA.npz", help="The model's inputs by name, and the target.")
    ],
    options: LoadOptions,
    tuned: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE.onnx", help="Where the result goes. Required.")
    ] = None,
    loss: Annotated[
        Literal["cross_entropy", "binary_cross_entropy", "mse", "none"],
        typer.Option(
            metavar="NAME",
            help="cross_entropy, binary_cross_entropy, mse, or none if the output is the loss.",
        ),
    ] = "cross_entropy",
    epochs: Annotated[int, typer.Option(min=1, metavar="N", help="Passes over the data.")] = 1,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Rows in a step.", show_default=f"the model's, or {DEFAULT_BATCH_SIZE}"
        ),
    ] = None,
    optimizer: Annotated[
        Literal["adamw", "adam", "sgd"], typer.Option(metavar="NAME", help="adamw, adam or sgd.")
    ] = "adamw",
    lr: Annotated[float, typer.Option(help="The learning rate.")] = 1e-3,
    weight_decay: Annotated[float | None, typer.Option(show_default="0.01 for adamw, else 0")] = None,
    momentum: Annotated[float, typer.Option(help="For sgd.")] = 0,
    trainable: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Weights or nodes to train. May be repeated.", show_default="all"),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The model's output for the loss.", show_default="the first"),
    ] = None,
    target: Annotated[str, typer.Option(metavar="NAME", help="The array that the loss reads.")] = "target",
    clip_norm: Annotated[float | None, typer.Option(help="Bound the norm of all gradients together.")] = None,
    accumulate: Annotated[int, typer.Option(min=1, metavar="N", help="Steps in one update.")] = 1,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="For shuffling and random operators.")] = 0,
    checkpoints: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Save checkpoints, and resume from the latest.")
    ] = None,
    checkpoint_every: Annotated[int, typer.Option(min=1, metavar="N", help="Steps between them.")] = 100,
    tensorboard: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Log for TensorBoard.")] = None,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Under mpiexec: the ranks take the batches in turns.")
    ] = False,
) -> None:
    """Train a model's weights on the arrays of a file, and save the result."""
    if tuned is None:  # `run` spells its file --output, so people do here
        mix_up = f"; --output {output} names the model's output that the loss reads" if output else ""
        raise InputError(f"say where the trained model goes with -o FILE.onnx{mix_up}")
    if momentum and optimizer != "sgd":
        raise InputError("--momentum needs --optimizer sgd")
    if not distributed or _is_first_rank():
        check_outputs({"-o": tuned}, source, [data], updates_model=True)
    callbacks: list[object] = [stolon.Checkpoint(checkpoints, checkpoint_every)] if checkpoints else []
    if tensorboard:
        callbacks.append(stolon.TensorBoard(tensorboard))
    with stolon.Trainer(
        source,
        None if loss == "none" else loss,
        _optimizer(optimizer, lr, weight_decay, momentum),
        trainable=trainable or "*",
        output=output,
        target=target,
        clip_norm=clip_norm,
        accumulate=accumulate,
        seed=seed,
        distributed=distributed,
        **options.keywords(),
    ) as trainer:
        ports, labels = trainer.inputs, None if loss == "none" else target
        batches = ShuffledBatches(read_dataset(data, ports, labels), ports, labels, batch_size, seed)
        steps_per_epoch = math.ceil(len(batches) / trainer.ranks)
        batches.keep_share(trainer.rank, trainer.ranks)
        if (steps := steps_per_epoch * epochs) < accumulate:
            raise InputError(f"--accumulate {accumulate} needs more steps than the {steps} that this makes")
        losses = trainer.fit(batches, epochs, resume=checkpoints, callbacks=callbacks, timeout=None)
        if trainer.rank:
            return
        trainer.export(tuned)
        if resumed := trainer.steps - len(losses):
            note(f"resumed after step {resumed}")
    _print_epochs(losses, resumed, steps_per_epoch)
    note(f"wrote {tuned}")


def _is_first_rank() -> bool:
    from stolon.train.ranks import world

    return (ranks := world()) is None or ranks.rank == 0


def _optimizer(
    name: str, lr: float, weight_decay: float | None, momentum: float
) -> "stolon.SGD | stolon.Adam":
    if name == "sgd":
        return stolon.SGD(lr, momentum, weight_decay=weight_decay or 0)
    kind = stolon.AdamW if name == "adamw" else stolon.Adam
    return kind(lr) if weight_decay is None else kind(lr, weight_decay=weight_decay)


def _print_epochs(losses: list[float], first_step: int, steps_per_epoch: int) -> None:
    epochs: dict[int, list[float]] = {}
    for step, loss in enumerate(losses, first_step):
        epochs.setdefault(step // steps_per_epoch + 1, []).append(loss)
    for epoch, own in epochs.items():
        typer.echo(f"epoch {epoch}: loss {fmean(own):.4g}")
