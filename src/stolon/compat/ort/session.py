"""`InferenceSession`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from stolon.compat.ort.options import RunOptions, SessionOptions
from stolon.core.dtypes import DType
from stolon.core.errors import StolonError
from stolon.core.ports import Metadata, Port
from stolon.loader import load

PROVIDER = "CPUExecutionProvider"

_Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]] | None
_ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]] | None

_TYPE_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """A model from a path or from bytes. It runs on the CPU, whichever providers are asked for."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: _Providers = None,
        provider_options: _ProviderOptions = None,
        **_: Any,
    ) -> None:
        # Subclasses and libraries read these attributes, so they have onnxruntime's names.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if self._model_path is None else None
        self._sess_options = sess_options or SessionOptions()
        _warn_of_absent(providers)
        threads = self._sess_options.intra_op_num_threads
        self._sess = load(path_or_bytes, threads=threads if threads > 0 else None)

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

            def stop() -> None:
                if run_options.terminate:
                    raise StolonError("the run was stopped, because its `terminate` flag is set")

            stop()
            results = self._sess._run_until(input_feed, names, stop)
        return [results[name] for name in names]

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
        return [PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: _Providers = None, provider_options: _ProviderOptions = None) -> None:
        _warn_of_absent(providers)

    def disable_fallback(self) -> None:
        """There is no second provider to fall back on."""

    def enable_fallback(self) -> None:
        """There is no second provider to fall back on."""


def _warn_of_absent(providers: _Providers) -> None:
    for provider in providers or ():
        name = provider if isinstance(provider, str) else provider[0]
        if name != PROVIDER:
            warnings.warn(f"the provider {name!r} is not available; {PROVIDER} is used", stacklevel=3)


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
