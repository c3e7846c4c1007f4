"""`stolon cache`."""

import typer

from stolon.cache import Cache
from stolon.core.sizes import format_size

app = typer.Typer()


@app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """Show or clear the compile cache. STOLON_CACHE_DIR moves it."""
    if context.invoked_subcommand is None:
        info()


@app.command()
def info() -> None:
    """Show where the cache is and how much it holds."""
    usage = Cache().info()
    typer.echo(f"folder   {usage.folder}")
    typer.echo(f"entries  {usage.entries}")
    typer.echo(f"size     {format_size(usage.bytes)} of {format_size(usage.limit)}")


@app.command()
def clear() -> None:
    """Remove the compiled models."""
    typer.echo(f"freed {format_size(Cache().clear())}")
