"""Compare the answers of the unmodified magika and rapidocr packages on onnxruntime and on Stolon.

Needs `pip install magika==1.0.3 rapidocr==3.10.0`. Exits with 1 if an answer differs.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.checks import exit_status

SCORE_TOLERANCE = 1e-3
LINES = (
    "The quick brown fox jumps over the lazy dog",
    "Invoice 2048-117, total $1,234.56",
    "Pack my box with five dozen liquor jugs",
    "Platform 9: departs 18:42",
    "SPHINX OF BLACK QUARTZ",
    "def area(r): return 3.14 * r ** 2",
)


class Answer(NamedTuple):
    labels: list[str]  # a file's type, or the lines of text
    boxes: list[list[list[float]]]
    scores: list[float]


def sample_files(folders: list[Path], count: int) -> list[Path]:
    """A file of each suffix, the commonest suffixes first."""
    by_suffix: dict[str, list[Path]] = {}
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        if not path.is_symlink() and path.is_file() and path.stat().st_size > 256:
            by_suffix.setdefault(path.suffix, []).append(path)
    return [paths[len(paths) // 2] for paths in sorted(by_suffix.values(), key=len, reverse=True)[:count]]


def render_images(fonts: list[Path], count: int, folder: Path) -> list[Path]:
    """Text in several fonts, sizes and angles, on noisy paper."""
    from PIL import Image, ImageDraw, ImageFont

    random, paths = np.random.default_rng(0), [folder / f"{index}.png" for index in range(count)]
    for index, path in enumerate(paths):
        size = int(random.integers(18, 36))
        text = "\n".join(random.choice(LINES, 2 + index % 3, replace=False))
        image = Image.fromarray(random.integers(215, 256, (18 * size, 30 * size, 3), np.uint8))
        font = ImageFont.truetype(fonts[index % len(fonts)], size)
        ImageDraw.Draw(image).multiline_text((size, 4 * size), text, (20, 20, 60), font, spacing=size)
        image.rotate((0, 4, 180, -7)[index % 4], Image.Resampling.BICUBIC, fillcolor="white").save(path)
    return paths


def answers(engine: str, files: list[Path], images: list[Path]) -> dict[str, list[Answer]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if engine == "stolon":
        from stolon.compat import ort

        ort.install()
    import onnxruntime
    from magika import Magika
    from rapidocr import RapidOCR

    assert onnxruntime.InferenceSession.__module__.startswith(engine)
    types = Magika().identify_paths(files)
    pages = map(RapidOCR(params={"Global.log_level": "error"}), images)
    return {
        "magika": [
            Answer([str(found.dl.label), str(found.output.label)], [], [found.score]) for found in types
        ],
        "rapidocr": [Answer(list(page.txts), page.boxes.tolist(), list(page.scores)) for page in pages],
    }


def compare(package: str, paths: list[Path], expected: list[Answer], actual: list[Answer]) -> bool:
    same, gaps = 0, [0.0]
    for path, theirs, ours in zip(paths, expected, actual, strict=True):
        if (ours.labels, ours.boxes) == (theirs.labels, theirs.boxes):
            same += 1
            gaps += np.abs(np.subtract(ours.scores, theirs.scores)).tolist()
        else:
            print(f"{path}\n  onnxruntime: {theirs}\n  stolon:      {ours}")
    kinds = len({label for answer in expected for label in answer.labels})
    print(f"{package}: {same} of {len(paths)} agree ({kinds} distinct labels); scores within {max(gaps):.1e}")
    return same == len(paths) and max(gaps) <= SCORE_TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, default=[Path("/usr/share"), Path("/usr/include")])
    parser.add_argument("--fonts", type=Path, default=Path("/usr/share/fonts"))
    parser.add_argument("--files", type=int, default=80)
    parser.add_argument("--images", type=int, default=8)
    arguments = parser.parse_args()
    files, fonts = sample_files(arguments.folders, arguments.files), sorted(arguments.fonts.rglob("*.ttf"))
    if not files or not fonts:
        parser.error("found no files to identify, or no .ttf font")
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        images = render_images(fonts, arguments.images, Path(folder))
        theirs, ours = (pool.submit(answers, x, files, images).result() for x in ("onnxruntime", "stolon"))
    inputs = {"magika": files, "rapidocr": images}
    agreed = [compare(package, paths, theirs[package], ours[package]) for package, paths in inputs.items()]
    return exit_status(agreed)
