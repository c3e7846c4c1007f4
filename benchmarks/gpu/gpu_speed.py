"""MiniLM and ResNet-50 on a GPU, beside eager PyTorch with TF32 off. It needs no network.

Both engines take inputs that are on the device and leave their outputs there, and each run is waited for.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import torch
import typer

import stolon
from benchmarks.models import torch_models
from stolon.cli.timing.race import ROUNDS, TURN_SECONDS, Timing, relative_error, rotated, speedup

TOLERANCE = 1e-4  # relative L2
WARM_UP_RUNS = 3  # cuDNN chooses its kernels, and Stolon records its graph


class Case(NamedTuple):
    build: Callable[[], Any]
    inputs: Callable[[int], dict[str, Any]]
    targets: dict[int, float]  # by batch, Stolon's speed over PyTorch's on an NVIDIA GPU


CASES = {
    "minilm": Case(torch_models.minilm, torch_models.minilm_inputs, {1: 1.5, 32: 1.0}),
    "resnet50": Case(torch_models.resnet50, torch_models.resnet50_inputs, {1: 1.5, 32: 0.6}),
}


def measure(
    device: Annotated[str, typer.Option(help="Beside any but CUDA, PyTorch runs on the CPU.")] = "cuda",
    model: Annotated[list[str] | None, typer.Option(help=" or ".join(CASES))] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="By default 1 and 32.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
) -> None:
    if unknown := set(model or ()) - CASES.keys():
        raise typer.BadParameter(f"no model is named {min(unknown)}: the choices are {', '.join(CASES)}")
    peer = torch.device(device if device.startswith("cuda") else "cpu")
    where = torch.cuda.get_device_name(peer) if peer.type == "cuda" else "the CPU"
    print(f"Stolon on {stolon.device(device)}, and PyTorch {torch.__version__} on {where}\n")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    torch.manual_seed(0)

    print(
        "| Model | Batch | Error | Stolon, ms | PyTorch, ms | Speedup | Target |", "|---" * 7 + "|", sep="\n"
    )
    for name in model or CASES:
        case = CASES[name]
        network = case.build().eval()
        with tempfile.TemporaryDirectory() as folder:
            path = export(network, case.inputs(2), Path(folder) / f"{name}.onnx")
            with stolon.load(path, device=device, fallback=False) as ours:
                network.to(peer)
                for size in batch or case.targets:
                    error, timings = compare(ours, device, network, peer, case.inputs(size), rounds)
                    target = case.targets.get(size) if peer.type == "cuda" else None
                    print(f"| {name} | {size} | {error:.0e} | {describe(timings, target)} |", flush=True)


def export(network: Any, example: Mapping[str, Any], path: Path) -> Path:
    batched = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    torch.onnx.export(
        network,
        tuple(example.values()),
        path,
        dynamo=True,
        verbose=False,
        input_names=list(example),
        output_names=["output"],
        dynamic_shapes=(batched,),  # `*inputs` counts as one argument
    )
    return path


def compare(
    ours: stolon.Model, device: str, network: Any, peer: Any, inputs: Mapping[str, Any], rounds: int
) -> tuple[float, dict[str, Timing]]:
    feeds = {name: stolon.tensor(each.numpy(), device=device) for name, each in inputs.items()}
    arguments = [each.to(peer) for each in inputs.values()]
    our_device = stolon.device(device)

    def run_stolon() -> Any:
        output = ours.run(feeds, on_device=True)["output"]
        our_device.synchronize()
        return output

    def run_pytorch() -> Any:
        with torch.inference_mode():
            output = network(*arguments)
        if peer.type == "cuda":
            torch.cuda.synchronize(peer)
        return output

    errors = [
        relative_error([run_stolon().numpy()], [run_pytorch().cpu().numpy()]) for _ in range(WARM_UP_RUNS)
    ]
    if max(errors) > TOLERANCE:
        raise SystemExit(f"Stolon differs from PyTorch, by a relative L2 error of {max(errors):.1e}")
    engines = {"stolon": run_stolon, "pytorch": run_pytorch}
    latencies: dict[str, list[float]] = {name: [] for name in engines}
    for number in range(rounds):
        for name in rotated(list(engines), number):
            latencies[name].append(take_turn(engines[name]))
    return max(errors), {name: Timing(each, peak_bytes=0) for name, each in latencies.items()}


def take_turn(run: Callable[[], object]) -> float:
    seconds: list[float] = []
    while sum(seconds) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def describe(timings: Mapping[str, Timing], target: float | None) -> str:
    ours, theirs = timings["stolon"], timings["pytorch"]
    ratio = speedup(ours, theirs)
    verdict = "none" if target is None else f"{target}, {'met' if ratio >= target else 'missed'}"
    return f"{ours.latency * 1e3:.2f} | {theirs.latency * 1e3:.2f} | {ratio:.2f} | {verdict}"


def main() -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(help=__doc__)(measure)
    app(prog_name=sys.argv[0])
