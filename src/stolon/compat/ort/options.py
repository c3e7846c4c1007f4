"""onnxruntime's options. Most tune machinery that Stolon does not have, and are only kept."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from stolon.compat.ort.values import OrtValue
from stolon.core.dtypes import Array
from stolon.core.errors import InputError, StolonError

TERMINATED = "the run was stopped, because its `terminate` flag is set"

# The config entries that are options of `stolon.load`, and how each is read from text.
_ENTRIES: dict[str, Callable[[str], object]] = {
    "stolon.cluster": str,
    "stolon.memory_limit": str,
    "stolon.placement": json.loads,
    "stolon.precision": str,
    "stolon.stages": int,
    "stolon.transport": str,
}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(eq=False, slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0  # Stolon's `threads`; 0 is the default
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, Array] = field(default_factory=dict, init=False, repr=False)
    _weight_files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _named_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """The session then reports that size, though one compilation still serves them all."""
        self._named_sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._denoted_sizes[denotation.lower()] = size

    def add_initializer(self, name: str, ortvalue: OrtValue) -> None:
        self._initializers[name] = ortvalue.numpy()

    def add_external_initializers(self, names: Sequence[str], ortvalues: Sequence[OrtValue]) -> None:
        if len(names) != len(ortvalues):
            raise InputError(f"there are {len(names)} names for {len(ortvalues)} initializers")
        for name, value in zip(names, ortvalues, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        if not len(names) == len(buffers) == len(lengths):
            raise InputError("each file's name needs one buffer and one length")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._weight_files[name] = memoryview(buffer).tobytes()[:length]

    def register_custom_ops_library(self, path: str) -> None:
        raise InputError(f"Stolon cannot use {path}, since its operators are written for onnxruntime")

    def _for_load(self) -> dict[str, Any]:
        """The options of `stolon.load` that these stand for."""
        options: dict[str, Any] = (
            {"threads": self.intra_op_num_threads} if self.intra_op_num_threads > 0 else {}
        )
        for key, text in self._entries.items():
            if key in _ENTRIES:
                try:
                    options[key.removeprefix("stolon.")] = _ENTRIES[key](text)
                except (TypeError, ValueError) as error:
                    raise InputError(f"the config entry {key!r} cannot be {text!r}: {error}") from error
            elif key.startswith("stolon."):
                raise InputError(f"there is no config entry {key!r}; Stolon's are {', '.join(_ENTRIES)}")
        return options


@dataclass(eq=False, slots=True)
class RunOptions:
    _submitted: set[Future[Any]] = field(default_factory=set, init=False, repr=False)
    terminate: bool = False  # set it from any thread to stop the runs that were given these options
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "terminate" and value:
            for future in self._submitted.copy():
                future.cancel()

    def _stop(self) -> None:
        if self.terminate:
            raise StolonError(TERMINATED)

    def _govern(self, future: Future[Any]) -> None:
        """Have `terminate` cancel it."""
        self._submitted.add(future)
        future.add_done_callback(self._submitted.discard)
        if self.terminate:
            future.cancel()


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise InputError(f"the options have no entry {key!r}")
    return entries[key]
