"""The program of a worker process."""


def serve(bootstrap: str, host: str | None = None) -> None:
    """Load a stage and run its steps, until the owner says to stop or falls silent.

    `host` is this machine's address on the cluster's network. Any thread may call this, and the
    process should end when it returns.
    """
    raise NotImplementedError
