"""Check stages: their results, throughput, memory and failures, locally and on Ray. Exits with 1 on a miss.

It runs in namespaces of its own. Ray's two nodes are in two network namespaces, joined by a veth pair.
"""

import itertools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from statistics import median

import numpy as np

import stolon
from benchmarks.checks import check, describe_setup, parser_for, run_checks
from benchmarks.distributed.ray_nodes import Node, is_isolated, isolated, running, why_not_isolated, workers
from benchmarks.models.cases import CASES, Feeds, noise, sentences, tokens
from benchmarks.models.zoo import model_path
from stolon.cli.timing.race import ROUNDS, relative_error, rotated

MIB = 1 << 20
MODELS = ("minilm", "resnet50", "smollm2")
TOLERANCE = 1e-5
LEAST_SPEEDUP, LEAST_SHARE_OF_COPIES = 1.7, 0.93  # either will do
TURN_STEPS = 40
LIMIT, MOST_WEIGHTS = 56 * MIB, 0.65
WAKE_UP_BYTES = 1024  # what threads read to wake each other; less than a row of weights
KILL_SECONDS, SILENCE_SECONDS = 5, 15
NEAR, FAR = "192.0.2.1", "192.0.2.2"  # reserved for examples


def changing_shapes(name: str) -> list[Feeds]:
    random = np.random.default_rng(0)
    if name == "minilm":
        return [sentences(random, *shape) for shape in [(1, 128), (3, 17), (1, 1), (8, 64), (2, 256)]]
    if name == "resnet50":
        return [{"pixel_values": noise(random, batch, 3, 224, 224)} for batch in (1, 3, 2)]
    return [tokens(random, new, past) for new, past in [(16, 0), (1, 16), (1, 17), (5, 40)]]


def outputs_of(model: stolon.Model, batches: Sequence[Feeds]) -> list[np.ndarray]:
    return [np.asarray(output) for outputs in model.map(batches) for output in outputs.values()]


def ip(arguments: str, enter: Sequence[str] = ()) -> None:
    subprocess.run([*enter, "ip", *arguments.split()], check=True)


@contextmanager
def far_machine(hidden: Sequence[Path]) -> Iterator[list[str]]:
    """Yield a prefix for commands that reach this namespace by one link, and see nothing in `hidden`."""
    command = ["unshare", "--net", "--mount", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout
        holder.stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", "--net", "--mount"]
        ip(f"link add near type veth peer name far netns {holder.pid}")
        try:
            ip("link set lo up", enter)
            for link, address, prefix in [("near", NEAR, []), ("far", FAR, enter)]:
                ip(f"address add {address}/30 dev {link}", prefix)
                ip(f"link set {link} up", prefix)
            for folder in hidden:
                subprocess.run([*enter, "mount", "-t", "tmpfs", "hidden", folder], check=True)
            yield enter
        finally:
            ip("link delete near")


class Bench(ExitStack):
    """What the checks share. The cluster starts when it is first needed."""

    def __init__(self, models: Sequence[str]) -> None:
        super().__init__()
        self.models = models
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._near = self._folder / "near"
        self._near.mkdir()
        os.environ.update(STOLON_CACHE_DIR=str(self._near / "cache"), TMPDIR=str(self._near))

    @cached_property
    def cluster(self) -> str:
        files = [model_path(name) for name in {"minilm", *self.models}]
        folders = {
            self._near,
            Path("/dev/shm"),
            *(x.parent for file in files for x in (file, file.resolve())),
        }
        enter = self.enter_context(far_machine(sorted(folders, reverse=True)))
        near, far = Node(NEAR, self._near, cpus=2), Node(FAR, self._folder / "far", cpus=2, enter=enter)
        return self.enter_context(running(near, far))


def same_results(bench: Bench, on_ray: bool) -> Iterator[bool]:
    for name in bench.models:
        path, batches = model_path(name), changing_shapes(name)
        with stolon.load(path, threads=1) as model:
            expected = outputs_of(model, batches)
        for stages in (2, 3):
            with stolon.load(
                path, stages=stages, cluster=bench.cluster if on_ray else None, threads=1
            ) as model:
                error = relative_error(outputs_of(model, batches), expected)
                nodes = len({worker.node for worker in workers()})
            yield check(
                error <= TOLERANCE and nodes == 1 + on_ray,
                f"{name} in {stages} stages {f'on {nodes} nodes' if on_ray else 'here'}, "
                f"at {len(batches)} shapes, is {error:.1e} from one stage ({TOLERANCE})",
            )


def steps_per_second(models: Sequence[stolon.Model], feeds: Feeds) -> float:
    """Of all the models at once. Filling and draining a pipeline are counted."""

    def steps_of(model: stolon.Model) -> int:
        return sum(1 for _ in model.map(itertools.repeat(feeds, TURN_STEPS // len(models))))

    start = time.perf_counter()
    with ThreadPoolExecutor(len(models)) as threads:
        return sum(threads.map(steps_of, models)) / (time.perf_counter() - start)


def throughput(bench: Bench) -> Iterator[bool]:
    """Two copies of the whole model, which exchange nothing, show what this machine's second core gives."""
    for name in ("minilm-1x128", "resnet50"):
        if (case := CASES[name]).model not in bench.models:
            continue
        load, feeds = partial(stolon.load, model_path(case.model), threads=1), case.feeds()
        with load() as one, load() as other, load(stages=2) as staged:
            teams = {"one": [one], "copies": [one, other], "stages": [staged]}
            rates: dict[str, list[float]] = {key: [] for key in teams}
            for model in (one, other, staged):
                outputs_of(model, [feeds] * 4)
            for number in range(ROUNDS):
                for key in rotated(list(teams), number):
                    rates[key].append(steps_per_second(teams[key], feeds))
        ratios, ceiling = (np.divide(rates[key], rates["one"]) for key in ("stages", "copies"))
        yield check(
            median(ratios) >= LEAST_SPEEDUP or median(ratios / ceiling) >= LEAST_SHARE_OF_COPIES,
            f"{name}: two stages run {median(rates['stages']):.1f} steps a second and one process "
            f"{median(rates['one']):.1f}: {median(ratios):.2f} times ({LEAST_SPEEDUP}), "
            f"and {min(ratios):.2f} to {max(ratios):.2f} by round; two copies give {median(ceiling):.2f}, "
            f"of which that is {median(ratios / ceiling):.2f} ({LEAST_SHARE_OF_COPIES})",
        )


def bytes_read(pid: int) -> int:
    """From files and pipes. What ZeroMQ receives is not counted."""
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def memory(_: Bench) -> Iterator[bool]:
    path, feeds = model_path("minilm"), CASES["minilm-1x128"].feeds()
    shapes = {name: array.shape for name, array in feeds.items()}
    with stolon.load(path, threads=1) as model:
        total, expected = model.summary(shapes).weight_bytes, outputs_of(model, [feeds])
    with stolon.load(path, stages=2, threads=1, memory_limit=LIMIT) as model:
        summary, error = model.summary(shapes), relative_error(outputs_of(model, [feeds]), expected)
        before = {pid: bytes_read(pid) for pid, _ in workers()}
        model.run(feeds)
        reads = [bytes_read(pid) - count for pid, count in before.items()]
    yield check(
        total > LIMIT and not summary.fitting and error <= TOLERANCE,
        f"minilm's {total / MIB:.1f} MiB in two stages under {LIMIT // MIB} MiB "
        f"take {summary.fitting or 'no fitting'}, and are {error:.1e} from one stage ({TOLERANCE})",
    )
    for stage, (entry, read) in enumerate(zip(summary.stages, reads, strict=True)):
        held = int(re.findall(r"weights .*?\((\d+) bytes", entry)[0])
        yield check(
            held <= MOST_WEIGHTS * total and read <= WAKE_UP_BYTES,
            f"stage {stage} holds {held / MIB:.1f} MiB, {held / total:.0%} of the weights "
            f"({MOST_WEIGHTS:.0%}), and reads {read} bytes in a run ({WAKE_UP_BYTES})",
        )


@contextmanager
def signalled(number: signal.Signals) -> Iterator[int]:
    os.kill(workers()[1].pid, number)
    yield 1


@contextmanager
def link_cut() -> Iterator[int]:
    ip("link set near down")
    yield [worker.node for worker in workers()].index(FAR)
    ip("link set near up")


def survives(model: stolon.Model, what: str, fault: AbstractContextManager[int], most: int) -> Iterator[bool]:
    """`fault` strikes in the middle of a `map`, and gives the stage that it struck."""
    batches = changing_shapes("minilm")
    with stolon.load(model_path("minilm"), threads=1) as whole:
        expected = outputs_of(whole, batches)
    before = relative_error(outputs_of(model, batches), expected)
    results = model.map(itertools.islice(itertools.cycle(batches), 100))
    next(results)
    with fault as stage:
        start, message = time.monotonic(), "no error"
        try:
            list(results)
        except stolon.WorkerError as error:
            message = str(error).splitlines()[0]
        seconds = time.monotonic() - start
    yield check(
        seconds <= most and f"stage {stage}" in message, f"{what}: in {seconds:.2f} s ({most}), {message}"
    )
    start = time.monotonic()
    after = relative_error(outputs_of(model, batches), expected)
    yield check(
        max(before, after) <= TOLERANCE,
        f"{what}: results are {before:.1e} from one stage before, and {after:.1e} after ({TOLERANCE}), "
        f"which took {time.monotonic() - start:.1f} s with the restart",
    )


def signals(bench: Bench, on_ray: bool) -> Iterator[bool]:
    cluster = bench.cluster if on_ray else None
    with stolon.load(model_path("minilm"), stages=2, cluster=cluster, threads=1) as model:
        for number, most in [(signal.SIGKILL, KILL_SECONDS), (signal.SIGSTOP, SILENCE_SECONDS)]:
            yield from survives(
                model, f"{number.name} {'on Ray' if on_ray else 'here'}", signalled(number), most
            )


def cut_link(bench: Bench) -> Iterator[bool]:
    with stolon.load(model_path("minilm"), stages=2, cluster=bench.cluster, threads=1) as model:
        yield from survives(model, "a cut link", link_cut(), SILENCE_SECONDS)


CHECKS: dict[str, Callable[[Bench], Iterator[bool]]] = {  # timings first, before Ray takes its share
    "throughput": throughput,
    "memory": memory,
    "results": partial(same_results, on_ray=False),
    "signals": partial(signals, on_ray=False),
    "ray-results": partial(same_results, on_ray=True),
    "ray-signals": partial(signals, on_ray=True),
    "link": cut_link,
}


def main() -> int:
    parser = parser_for(CHECKS, __doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="for results and throughput")
    arguments = parser.parse_args()
    models = arguments.model or MODELS
    if not is_isolated():
        if reason := why_not_isolated():
            sys.exit(reason)
        for name in {"minilm", *models}:
            model_path(name)  # while there is a network
        command = isolated(sys.executable, "-u", "-m", "benchmarks", "cluster", *sys.argv[1:])
        os.execvp(command[0], command)
    print(describe_setup([]))
    with Bench(models) as bench:
        return run_checks(CHECKS, arguments.only, bench)
