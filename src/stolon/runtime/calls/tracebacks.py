"""Errors that can be kept without keeping a run's memory."""

import traceback
from concurrent.futures import CancelledError

from stolon.core.errors import StolonError


def drop_frames(error: BaseException) -> None:
    """Whoever keeps an error must not keep the run's memory, which Stolon's frames refer to.

    Even a cleared frame holds its closure, so Ctrl-C and errors that explain themselves lose those frames.
    """
    if not isinstance(error, StolonError | CancelledError | KeyboardInterrupt):
        traceback.clear_frames(error.__traceback__)
        return
    link: BaseException | None = error
    while link is not None and not _was_caught_by_the_caller(link):
        link.__traceback__, link = None, link.__cause__ or link.__context__


def _was_caught_by_the_caller(error: BaseException) -> bool:
    catcher = error.__traceback__
    module = "stolon" if catcher is None else catcher.tb_frame.f_globals.get("__name__", "")
    return bool(module.partition(".")[0] != "stolon")
