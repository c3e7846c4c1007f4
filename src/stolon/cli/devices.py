"""`stolon devices`."""

import re
from contextlib import suppress
from pathlib import Path

import typer

import stolon
from stolon.backends.cpu.target import host_target
from stolon.backends.cpu.threads import available_cores
from stolon.backends.discovery import GPU_KINDS, gpus


def list_devices() -> None:
    """List the devices that --device can name, and say why the others are missing."""
    typer.echo(f"{stolon.device('cpu')}  {describe_cpu()}")
    for kind in GPU_KINDS:
        try:
            for gpu in gpus(kind):
                typer.echo(f"{gpu}  {gpu.driver.description}")
        except stolon.DeviceError as error:
            typer.echo(f"{kind}  not available: {error}")


def describe_cpu() -> str:
    target, cores = host_target(), available_cores()
    names = []
    with suppress(OSError):
        names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = f"{names[0]} ({target.cpu})" if names else target.cpu
    return f"{name}, {8 * target.vector_bytes}-bit vectors, {cores} core{'s' * (cores > 1)}"
