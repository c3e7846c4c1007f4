"""Loads a folder's model as the decoder that suits it."""

import inspect
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from stolon.api.load import devices_of_stages, load
from stolon.api.model import Model
from stolon.core.sizes import parse_size
from stolon.generate.copying_decoder import CopyingDecoder
from stolon.generate.decoder import Decoder
from stolon.generate.folder import ModelFolder
from stolon.generate.paged_decoder import PagedDecoder
from stolon.generate.ports import DecoderPorts
from stolon.loading.fallbacks import callers_level
from stolon.loading.linking import link, new_shared, programs_for
from stolon.system import forks


def load_decoder(folder: ModelFolder, options: Mapping[str, Any]) -> Decoder[Any]:
    """`options` are those of `load`."""
    given = inspect.signature(load).bind(folder.model, **options)
    given.apply_defaults()
    device, stages = given.arguments.pop("device"), given.arguments.pop("stages")
    chosen, decoding = SimpleNamespace(**given.arguments), folder.decoding()
    devices = devices_of_stages(device, stages, chosen.transport)
    if len(devices) > 1 or chosen.cluster is not None:
        with forks.excluded():
            from stolon.distributed.loading import load_in_stages  # and with it onnx and ZeroMQ
            from stolon.generate.staged_decoder import StagedDecoder

        staged = load_in_stages(devices=devices, decoding=decoding, **vars(chosen))
        if staged.split.stages[0].decoding:
            most_bytes = chosen.memory_limit and parse_size(chosen.memory_limit, "memory_limit")
            return StagedDecoder(staged, most_bytes)
        model, limit = Model(staged), None  # its stages keep their own limits
        reason = staged.split.why_unpaged or "stages keep pages only on CPUs, and with no placement"
    else:
        shared = new_shared(devices[0], chosen.threads, chosen.memory_limit, None)
        programs = programs_for(folder.model, shared, chosen.placement, chosen.precision)
        # On a GPU the pages lie beside their table, which no copy and no swap may take elsewhere.
        may_page = not (programs.placement.gpus and (programs.placement.overrides or shared.limit))
        programs.decoding = decoding._replace(may_page=may_page)
        executor = link(programs, programs.name, shared, chosen.fallback)
        model, limit = Model(executor, on_close=shared.close), shared.limit
        if (program := executor.variants.latest.program).page_bytes:
            return PagedDecoder(model, shared, program.page_bytes)
        reason = program.why_unpaged or "a GPU keeps pages only with no memory limit and no placement"
    try:
        ports = DecoderPorts(model.inputs, model.outputs, folder)
        text = f"{folder.model} serves one request at a time and copies its cache, which is slow"
        warnings.warn(f"{text}: {reason}", UserWarning, stacklevel=callers_level())
        return CopyingDecoder(model, limit, ports, decoding.context_length)
    except BaseException:
        model.close()
        raise
