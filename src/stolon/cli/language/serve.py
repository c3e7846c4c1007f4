"""`stolon serve`."""

from importlib.util import find_spec
from typing import Annotated

import typer

import stolon
from stolon.cli.options import FileInFolder, LanguageFolder, LoadOptions, with_option_groups
from stolon.cli.terminal import note
from stolon.core.errors import StolonError
from stolon.core.sizes import parse_size
from stolon.system.extras import pip_install


@with_option_groups
def serve_model(
    model: LanguageFolder,
    options: LoadOptions,
    file: FileInFolder = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="STOLON_API_KEY", help="What clients must send.")
    ] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="Running and waiting. More get a 429.")] = 64,
    max_request_size: Annotated[str, typer.Option(metavar="SIZE", help="A larger body gets a 413.")] = "1MiB",
) -> None:
    """Serve a language model over HTTP, as OpenAI's API does."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise StolonError(f"the server needs FastAPI and uvicorn: {pip_install('stolon[serve]')}")
    from stolon.serve.access import AccessPolicy
    from stolon.serve.server import HttpServer

    access, size = AccessPolicy(host, api_key), parse_size(max_request_size, "--max-request-size")
    # The port comes first, so that a bad one is refused before a long load.
    with access.listen(port) as listener, stolon.LanguageModel(model, file=file, **options.keywords()) as lm:

        def announce(url: str) -> None:
            note(f"serving {lm.name} at {url}")

        server = HttpServer(lm, access, max_requests=max_requests, max_request_bytes=size, on_ready=announce)
        server.run([listener])
