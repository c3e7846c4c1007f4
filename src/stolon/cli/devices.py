"""`stolon devices`."""

import typer

import stolon
from stolon.backends.cpu.target import host_target
from stolon.backends.discovery import GPU_KINDS, gpus
from stolon.system.cores import available_cores, processor_name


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
    name = f"{model} ({target.cpu})" if (model := processor_name()) else target.cpu
    return f"{name}, {8 * target.vector_bytes}-bit vectors, {cores} core{'s' * (cores > 1)}"
