"""The arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import stolon
from stolon.backends.discovery import placed
from stolon.backends.gpu.target import Placement
from stolon.core.errors import InputError
from stolon.core.sizes import parse_size

Source = Annotated[
    str, typer.Argument(metavar="MODEL", help=r"An ONNX file, or hf://owner/repo\[@rev]/file.onnx.")
]
LanguageFolder = Annotated[
    str, typer.Argument(metavar="MODEL", help=r"A folder, or hf://owner/repo\[@rev]\[/folder].")
]
FileInFolder = Annotated[str | None, typer.Option(help="Which .onnx file, if the folder has several.")]
Archive = Annotated[Path | None, typer.Option("--inputs", metavar="FILE.npz", help="The inputs, by name.")]
Files = Annotated[
    list[str] | None, typer.Option("--input", metavar="NAME=FILE.npy", help="One input. May be repeated.")
]
Shapes = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="An input's shape. May be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `stolon.load`. A field here is a flag of every command that loads a model."""

    device: Annotated[str, typer.Option(help="Where the model runs, or with commas each stage.")] = "cpu"
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads.", show_default="all cores")] = None
    precision: Annotated[str, typer.Option(help="exact, bf16 (some CPUs) or tf32 (some GPUs).")] = "exact"
    memory_limit: Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 256MiB.")] = None
    fallback: Annotated[bool, typer.Option(help="Allow ONNX's slow reference evaluator.")] = True
    placement: Annotated[
        list[str] | None, typer.Option(metavar="GLOB=DEVICE", help="Where some nodes run. May be repeated.")
    ] = None
    stages: Annotated[int, typer.Option(min=1, help="Split the model among this many processes.")] = 1
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the stages on Ray.")] = None
    transport: Annotated[str, typer.Option(help="What carries tensors between stages: socket or rdma.")] = (
        "socket"
    )

    def __post_init__(self) -> None:
        if self.memory_limit is not None:  # not every command gets as far as using it
            parse_size(self.memory_limit, "--memory-limit")

    @property
    def uses_workers(self) -> bool:
        return self.stages > 1 or self.cluster is not None

    def keywords(self) -> dict[str, Any]:
        pairs = [text.rpartition("=") for text in self.placement or ()]
        if not all(glob for glob, _, _ in pairs):
            raise InputError("--placement takes GLOB=DEVICE, such as '/encoder/*=cpu'")
        devices = self.device.split(",") if "," in self.device and self.stages > 1 else self.device
        return asdict(self) | {"device": devices, "placement": {glob: device for glob, _, device in pairs}}

    def placed(self) -> Placement:
        return placed(stolon.device(self.device), self.keywords()["placement"], self.precision)

    def load(self, source: str) -> stolon.Model:
        return stolon.load(source, **self.keywords())


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each parameter that is a dataclass, after the command's own."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {x.name: x.annotation for x in parameters if is_dataclass(x.annotation)}
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}
    shown = [x for x in parameters if x.name not in groups]
    shown += (x for own in flags.values() for x in own.values())

    @functools.wraps(command)
    def gather(**arguments: Any) -> None:
        given = {name: groups[name](**{x: arguments.pop(x) for x in own}) for name, own in flags.items()}
        command(**given, **arguments)

    gather.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    gather.__annotations__ = {each.name: each.annotation for each in shown}
    return gather
