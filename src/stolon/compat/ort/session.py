"""`InferenceSession`."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stolon.api.load import load
from stolon.backends.discovery import device
from stolon.compat.ort.options import TERMINATED, RunOptions, SessionOptions
from stolon.compat.ort.profiling import Profile
from stolon.compat.ort.providers import CPU, ProviderOptions, Providers, first_available
from stolon.core.dtypes import DType
from stolon.core.ports import Metadata, Port
from stolon.system.finalisers import finalise

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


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
        self.__load = partial(load, path_or_bytes, **options._for_load())
        self.__provider = first_available(providers, provider_options)
        self._sess = self.__load(device=self.__provider.device)
        self.__stream = device().stream()  # its own, so that a slow callback holds up no other session
        self.__end_profile: Callable[[], str | None] = lambda: None
        if options.enable_profiling:
            self.__end_profile = finalise(self, Profile(options.profile_file_prefix).end)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs in the order asked, or all of them if none is named."""
        names = output_names or [port.name for port in self._sess.outputs]
        if run_options is None:
            results = self._sess.run(input_feed, names)
        else:
            run_options._stop()
            results = self._sess._run_until(input_feed, names, run_options._stop)
        return [results[name] for name in names]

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
            options._govern(future := self._sess.submit(input_feed, stream, outputs=names))
        stream.enqueue(partial(future.add_done_callback, report))  # so it is never called on this thread

    def end_profiling(self) -> str:
        """Writes the profile and gives its file's name, which is empty if none is being taken."""
        return self.__end_profile() or ""

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._sess.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_node_arg, self._sess.outputs))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(map(_node_arg, self._sess._signature.overridable))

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
            self._sess = self.__load(device=provider.device)
        self.__provider = provider

    def disable_fallback(self) -> None:
        """A run that fails is never tried on another provider."""

    def enable_fallback(self) -> None:
        """A run that fails is never tried on another provider."""


def _node_arg(port: Port) -> NodeArg:
    text = f"tensor({_type_name(port.dtype)})"
    for container in reversed(port.containers):
        if container == "map" and port.key is not None:
            text = f"map({_type_name(port.key)},{text})"
        else:
            text = f"{'seq' if container == 'sequence' else container}({text})"
    is_tensor = port.containers in ((), ("optional",))
    return NodeArg(port.name, text, list(port.shape or ()) if is_tensor else [])


def _type_name(dtype: DType) -> str:
    return _TYPE_NAMES.get(dtype.name, dtype.name.replace("_", ""))
