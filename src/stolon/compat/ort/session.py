"""`InferenceSession`."""

import operator
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from stolon.api.load import load
from stolon.backends.discovery import device
from stolon.compat.ort.binding import IOBinding
from stolon.compat.ort.node_args import NodeArg, Shapes
from stolon.compat.ort.options import TERMINATED, RunOptions, SessionOptions
from stolon.compat.ort.profiling import Profile
from stolon.compat.ort.providers import CPU, ProviderOptions, Providers, first_available
from stolon.compat.ort.values import OrtValue, plain_feeds
from stolon.core.errors import InputError
from stolon.core.ports import Metadata
from stolon.loading import hub
from stolon.loading.sources import ModelLike
from stolon.runtime.executor.request import never
from stolon.system import forks
from stolon.system.files import expanded
from stolon.system.finalisers import finalise

_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
_SEED: list[int | None] = [None]  # onnxruntime's interface makes it the whole process's


def set_seed(seed: int) -> None:
    """Sessions that are made from now on draw from it, in the random operators that have no seed."""
    _SEED[0] = operator.index(seed)


class InferenceSession:
    """A model from a path or from bytes, on the first of the `providers` that is available."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **_: Any,
    ) -> None:
        # Subclasses and libraries read these attributes, so they have onnxruntime's names.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if self._model_path is None else None
        self._sess_options = options = sess_options or SessionOptions()
        # These are mangled, so that they are in no subclass's way.
        self.__settings = options._for_load()
        self.__sizes = dict(options._named_sizes), dict(options._denoted_sizes)
        self.__provider = first_available(providers, provider_options)
        self.__model: ModelLike = path_or_bytes
        if self._model_path and not self._model_path.startswith(hub.SCHEME):
            self.__model = expanded(self._model_path).absolute()  # it may be loaded again, from elsewhere
        replaces_weights = options._initializers or options._weight_files
        if replaces_weights or options.optimized_model_filepath or _SEED[0] is not None:
            self.__edit(options)
        self.__start()
        if options.enable_profiling:
            profile = Profile(options.profile_file_prefix)
            self.__end_profile: Callable[[], str | None] = finalise(self, profile.end)
        self.__profiled_from = time.time_ns() if options.enable_profiling else 0

    def __edit(self, options: SessionOptions) -> None:
        with forks.excluded():
            from stolon.compat.ort import edits

            self.__model = edits.edited(self.__model, options._initializers, options._weight_files, _SEED[0])
            if path := options.optimized_model_filepath:
                edits.write(self.__model, Path(path), options._entries.get(_WEIGHTS_FILE))

    def __start(self) -> None:
        self._sess = load(self.__model, device=self.__provider.device, **self.__settings)
        self.__shapes = Shapes(self.__model, self._sess._signature, *self.__sizes)
        self.__stream = device().stream()  # its own, so that a slow callback holds up no other session
        self.__end_profile = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        """All but what `__start` makes, so a copy loads the model again."""
        started = ("_sess", *(f"_InferenceSession__{x}" for x in ("shapes", "stream", "end_profile")))
        return {name: value for name, value in vars(self).items() if name not in started}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__start()

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs in the order asked, or all of them if none is named."""
        names = output_names or [port.name for port in self._sess._signature.outputs]
        if run_options is None:
            results = self._sess.run(plain_feeds(input_feed), names)
        else:
            run_options._stop()
            results = self._sess._run_until(plain_feeds(input_feed), names, run_options._stop)
        return [results[name] for name in names]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        ports = {port.name: port for port in self._sess.outputs}
        results = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return [OrtValue(x, ports[name]) for name, x in zip(output_names or ports, results, strict=True)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if getattr(iobinding, "_session", None) is not self:
            raise InputError("run_with_iobinding takes what this session's io_binding() gave")
        stop = never if run_options is None else run_options._stop
        stop()
        iobinding._run(stop)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(results, user_data, "")` afterwards, or with no results and an error's text."""
        names = list(output_names or (port.name for port in self._sess.outputs))

        def report(future: Future[dict[str, Any]]) -> None:
            if error := TERMINATED if future.cancelled() else future.exception():
                callback([], user_data, str(error) or repr(error))
            else:
                callback([future.result()[name] for name in names], user_data, "")

        options, stream = run_options or RunOptions(), self.__stream
        if options.terminate:
            future: Future[dict[str, Any]] = Future()
            future.cancel()
        else:
            options._govern(future := self._sess.submit(plain_feeds(input_feed), stream, outputs=names))
        stream.enqueue(partial(future.add_done_callback, report))  # so it is never called on this thread

    def end_profiling(self) -> str:
        """Writes the profile and gives its file's name, which is empty if none is being taken."""
        return self.__end_profile() or ""

    def get_profiling_start_time_ns(self) -> int:
        return self.__profiled_from

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(port, self.__shapes.of_input) for port in self._sess.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(port, self.__shapes.of_output) for port in self._sess.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg(port, self.__shapes.of_input) for port in self._sess._signature.overridable]

    def get_modelmeta(self) -> Metadata:
        metadata = self._sess._signature.metadata
        return replace(metadata, custom_metadata_map=dict(metadata.custom_metadata_map))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return list(dict.fromkeys([self.__provider.name, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {self.__provider.name: dict(self.__provider.options)} | {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Loads the model again, if this is another device."""
        provider = first_available(providers, provider_options)
        if provider.device != self.__provider.device:
            self._sess = load(self.__model, device=provider.device, **self.__settings)
        self.__provider = provider

    def disable_fallback(self) -> None:
        """A run that fails is never tried on another provider."""

    enable_fallback = disable_fallback
