"""The program in an engine's process: it loads one model, and times it on request.

It runs as a script and imports Stolon only to time it, so that no peer's memory or start-up time
includes any of Stolon. Messages are pickles on the pipes to the parent that started it.
"""

import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import IO, Any

Run = Callable[[Mapping[str, Any]], list[Any]]
Loader = Callable[[str, Mapping[str, Any]], Run]


def load_stolon(model: str, options: Mapping[str, Any]) -> Run:
    import stolon

    loaded = stolon.load(model, **options)
    return lambda feeds: list(loaded.run(feeds).values())


def load_onnxruntime(model: str, options: Mapping[str, Any]) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options["threads"]
    settings.log_severity_level = 4  # errors arrive as exceptions
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def load_openvino(model: str, options: Mapping[str, Any]) -> Run:
    # Importing OpenVINO reports to its maker unless this import fails.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"INFERENCE_NUM_THREADS": options["threads"], "PERFORMANCE_HINT": "LATENCY"}
    if options.get("precision") != "bf16":  # left alone, it computes in bfloat16 where the processor can
        settings |= {
            "INFERENCE_PRECISION_HINT": "f32",
            "KV_CACHE_PRECISION": "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda feeds: list(request.infer(feeds, share_inputs=True).values())


LOADERS = {"stolon": load_stolon, "onnxruntime": load_onnxruntime, "openvino": load_openvino}


def median_latency(call: Callable[[], object], seconds: float) -> float:
    """Repeat a call for about `seconds`. The first only warms the CPU's caches, unless it is the only one."""
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not samples:
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:] or samples)


def send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, protocol=5)  # writes arrays without a copy, which would raise the peak
    pipe.flush()


def main(loaders: Mapping[str, Loader]) -> None:
    """Answer a job with its outputs, and then each duration with a latency."""
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what an engine prints must not land among the replies
    try:
        engine, model, feeds, options = pickle.load(requests)
        run = loaders[engine](model, options)
        send(run(feeds), replies)
        while True:
            seconds = pickle.load(requests)
            send(median_latency(lambda: run(feeds), seconds), replies)
    except Exception as error:
        send(RuntimeError(str(error).strip() or type(error).__name__), replies)


if __name__ == "__main__":
    main(LOADERS)
