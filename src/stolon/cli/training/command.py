"""`stolon train`."""

import math
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, cast

import typer

import stolon
from stolon.cli.options import FileInFolder, LoadOptions, Source, with_option_groups
from stolon.cli.overwrites import check_outputs
from stolon.cli.terminal import note
from stolon.cli.training.dataset import DEFAULT_BATCH_SIZE, DEFAULT_TEXTS, Shuffled, array_batches
from stolon.core.errors import InputError
from stolon.system.files import check_writable


@with_option_groups
def train_model(
    source: Source,
    data: Annotated[
        Path,
        typer.Argument(
            metavar="DATA", help="A .npz file of the inputs and the target, or JSON Lines of texts or chats."
        ),
    ],
    options: LoadOptions,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", "-o", metavar="PATH", help="The result's file, or a language model's folder. Required."
        ),
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="PATH", help="The same as --out.")] = None,
    file: FileInFolder = None,
    validation: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Evaluate these after each epoch.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(min=2, metavar="N", help="Cut texts to this many tokens.")
    ] = None,
    lora: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Train adapters on these matmuls. May be repeated."),
    ] = None,
    lora_rank: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Of the adapters.", show_default="8")
    ] = None,
    lora_alpha: Annotated[
        float | None, typer.Option(help="Their scale times their rank.", show_default="8")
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
            min=1,
            metavar="N",
            help="Rows in a step.",
            show_default=f"the model's, or {DEFAULT_BATCH_SIZE}, or {DEFAULT_TEXTS} texts",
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
        typer.Option(
            metavar="GLOB",
            help="Weights or nodes to train. May be repeated.",
            show_default="all, or with --lora none",
        ),
    ] = None,
    loss_output: Annotated[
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
    """Train a model's weights on the arrays or the texts of a file, and save the result."""
    if (tuned := out or output) is None or (out and output):
        mix_up = "; --loss-output names the model's output that the loss reads" * bool(tuned)
        raise InputError(f"say where the trained model goes with one -o PATH{mix_up}")
    if momentum and optimizer != "sgd":
        raise InputError("--momentum needs --optimizer sgd")
    adapters = {name: x for name, x in (("rank", lora_rank), ("alpha", lora_alpha)) if x is not None}
    if adapters and not lora:
        raise InputError(f"--lora-{min(adapters)} needs --lora, with the matmuls to adapt")
    files = [data, *filter(None, [validation])]
    if not distributed or _is_first_rank():
        _check_destination(tuned, source, file, files)
    callbacks: list[object] = [stolon.Checkpoint(checkpoints, checkpoint_every)] if checkpoints else []
    if tensorboard:
        callbacks.append(stolon.TensorBoard(tensorboard))
    with stolon.Trainer(
        source,
        None if loss == "none" else loss,
        _optimizer(optimizer, lr, weight_decay, momentum),
        trainable=trainable or None,
        lora=stolon.LoRA(lora, **cast(Any, adapters)) if lora else None,
        file=file,
        output=loss_output,
        target=target,
        clip_norm=clip_norm,
        accumulate=accumulate,
        seed=seed,
        distributed=distributed,
        **options.keywords(),
    ) as trainer:

        def read(path: Path) -> Shuffled:
            if path.suffix.lower() in (".jsonl", ".json", ".ndjson"):
                from stolon.cli.training.json_lines import text_batches  # which imports the trainer

                return text_batches(path, trainer._text_encoder, trainer.inputs, max_length, batch_size, seed)
            return array_batches(path, trainer.inputs, None if loss == "none" else target, batch_size, seed)

        batches, held_out = read(data), read(validation) if validation else None
        steps_per_epoch = math.ceil(len(batches) / trainer.ranks)
        batches.keep_share(trainer.rank, trainer.ranks)
        if held_out is not None:
            held_out.keep_share(trainer.rank, trainer.ranks)
        if (steps := steps_per_epoch * epochs) < accumulate:
            raise InputError(f"--accumulate {accumulate} needs more steps than the {steps} that this makes")
        losses = trainer.fit(
            batches,
            epochs,
            validation=held_out,
            resume=checkpoints,
            callbacks=[*callbacks, scores := _Scores()],
            timeout=None,
        )
        if trainer.rank:
            return
        trainer.export(tuned)
        if resumed := trainer.steps - len(losses):
            note(f"resumed after step {resumed}")
    _print_epochs(losses, resumed, steps_per_epoch, scores)
    note(f"wrote {tuned}")


class _Scores(dict[int, Mapping[str, float]]):
    """Each validation's, by step."""

    def on_validation(self, trainer: "stolon.Trainer", scores: Mapping[str, float]) -> None:
        self[trainer.steps] = scores


def _check_destination(tuned: Path, source: str, file: str | None, data: list[Path]) -> None:
    from stolon.train.data.decoders import FolderCopy, open_folder

    if (folder := open_folder(source, file)) and tuned.suffix != ".onnx":
        model = FolderCopy(folder).check(tuned)
        check_writable(model if model.parent.is_dir() else tuned, through_link=False)
    else:
        check_outputs({"-o": tuned}, folder.model if folder else source, data, updates_model=True)


def _is_first_rank() -> bool:
    from stolon.train.parallel.ranks import world

    return (ranks := world()) is None or ranks.rank == 0


def _optimizer(
    name: str, lr: float, weight_decay: float | None, momentum: float
) -> "stolon.SGD | stolon.Adam":
    if name == "sgd":
        return stolon.SGD(lr, momentum, weight_decay=weight_decay or 0)
    kind = stolon.AdamW if name == "adamw" else stolon.Adam
    return kind(lr) if weight_decay is None else kind(lr, weight_decay=weight_decay)


def _print_epochs(losses: list[float], first_step: int, steps_per_epoch: int, scores: _Scores) -> None:
    from stolon.train.epochs import described

    epochs: dict[int, list[float]] = {}
    for step, loss in enumerate(losses, first_step):
        epochs.setdefault(step // steps_per_epoch + 1, []).append(loss)
    for epoch, own in epochs.items():
        validated = scores.get(epoch * steps_per_epoch)
        typer.echo(
            f"epoch {epoch}: loss {fmean(own):.4g}"
            + (f", validation {described(validated)}" if validated else "")
        )
