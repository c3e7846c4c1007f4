"""Loads a folder's model as the decoder that suits it."""

import inspect
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from stolon.api.load import load
from stolon.api.model import Model
from stolon.generate.copying_decoder import CopyingDecoder
from stolon.generate.decoder import Decoder
from stolon.generate.folder import ModelFolder
from stolon.generate.paged_decoder import PagedDecoder
from stolon.generate.ports import DecoderPorts
from stolon.loading.fallbacks import callers_level
from stolon.loading.linking import link, new_shared, programs_for


def load_decoder(folder: ModelFolder, options: Mapping[str, Any]) -> Decoder[Any]:
    """`options` are those of `load`. Stages load as they are, and keep their own limits."""
    given = inspect.signature(load).bind(folder.model, **options)
    given.apply_defaults()
    chosen, decoding = SimpleNamespace(**given.arguments), folder.decoding()
    if chosen.stages != 1 or chosen.cluster is not None:
        model, limit, reason = load(folder.model, **options), None, ""
    else:
        shared = new_shared(chosen.device, chosen.threads, chosen.memory_limit, None)
        programs = programs_for(folder.model, shared, chosen.placement, chosen.precision)
        programs.decoding = decoding._replace(may_page=not programs.placement.gpus)
        executor = link(programs, programs.name, shared, chosen.fallback)
        model, limit = Model(executor, on_close=shared.close), shared.limit
        if (program := executor.variants.latest.program).page_bytes:
            return PagedDecoder(model, shared, program.page_bytes)
        reason = program.why_unpaged
    try:
        ports = DecoderPorts(model.inputs, model.outputs, folder)
        if reason:
            text = f"{folder.model} serves one request at a time and copies its cache, which is slow"
            warnings.warn(f"{text}: {reason}", UserWarning, stacklevel=callers_level())
        return CopyingDecoder(model, limit, ports, decoding.context_length)
    except BaseException:
        model.close()
        raise
