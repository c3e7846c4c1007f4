"""The models and the inputs that the libraries of `drop_ins` are given. All but the files lie in the zoo."""

import shutil
import wave
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models.zoo import built

LINES = (
    "The quick brown fox jumps over the lazy dog",
    "Invoice 2048-117, total $1,234.56",
    "Pack my box with five dozen liquor jugs",
    "Platform 9: departs 18:42",
    "SPHINX OF BLACK QUARTZ",
    "def area(r): return 3.14 * r ** 2",
)
SENTENCES = (
    "The train to the coast was late again, and nobody told us why.",
    "I have never eaten a better loaf of bread.",
    "She repaired the old radio with a spoon and some wire.",
    "After three days of rain the river covered the lower meadow.",
    "This film is far too long, and its jokes are tired.",
    "Please leave the key under the blue pot by the door.",
    "What a wonderful surprise it was to see them all again!",
    "The committee will publish its report in the spring.",
)
# Thirty-two passages of one to four sentences.
TEXTS = [" ".join((SENTENCES * 2)[start : start + count]) for start in range(8) for count in range(1, 5)]
SYSTEM_FOLDERS, FONTS = (Path("/usr/share"), Path("/usr/include")), Path("/usr/share/fonts")
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def system_files(count: int = 80) -> list[Path]:
    """A file of each suffix, the commonest suffixes first."""
    by_suffix: dict[str, list[Path]] = {}
    for path in sorted(path for folder in SYSTEM_FOLDERS for path in folder.rglob("*")):
        if not path.is_symlink() and path.is_file() and path.stat().st_size > 256:
            by_suffix.setdefault(path.suffix, []).append(path)
    return [paths[len(paths) // 2] for paths in sorted(by_suffix.values(), key=len, reverse=True)[:count]]


def pages(folder: Path, count: int = 8) -> None:
    """Text in several fonts, sizes and angles, on noisy paper."""
    from PIL import Image, ImageDraw, ImageFont

    if not (fonts := sorted(FONTS.rglob("*.ttf"))):
        raise FileNotFoundError(f"there is no .ttf font in {FONTS}")
    folder.mkdir()
    random = np.random.default_rng(0)
    for index in range(count):
        size = int(random.integers(18, 36))
        text = "\n".join(random.choice(LINES, 2 + index % 3, replace=False))
        image = Image.fromarray(random.integers(215, 256, (18 * size, 30 * size, 3), np.uint8))
        font = ImageFont.truetype(fonts[index % len(fonts)], size)
        ImageDraw.Draw(image).multiline_text((size, 4 * size), text, (20, 20, 60), font, spacing=size)
        turned = image.rotate((0, 4, 180, -7)[index % 4], Image.Resampling.BICUBIC, fillcolor="white")
        turned.save(folder / f"{index}.png")


def downloaded(repository: str, files: list[str], folder: Path) -> None:
    from huggingface_hub import hf_hub_download

    folder.mkdir()
    for file in files:
        shutil.copy(hf_hub_download(repository, file), folder / Path(file).name)


def exported(repository: str, task: str, folder: Path) -> None:
    from optimum.exporters.onnx import main_export

    main_export(repository, folder, task, do_validation=False)


def sentence_model(folder: Path) -> None:
    from sentence_transformers import SentenceTransformer

    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx").save(str(folder))


def chroma_home(folder: Path) -> None:
    """Chroma's own copy of MiniLM is on no hub."""
    shutil.copytree(prepared("minilm"), folder / "onnx")


def rembg_home(folder: Path) -> None:
    """A U-Net with random weights, since rembg's own models are on no hub."""
    import torch

    from benchmarks.models import random_networks

    folder.mkdir()
    torch.manual_seed(0)
    picture = torch.randn(1, 3, 320, 320)
    net = random_networks.calibrated(random_networks.unet(), picture).eval()
    torch.onnx.export(net, (picture,), folder / "unet.onnx", dynamo=False)


def speech(folder: Path) -> None:
    """Piper reads the sentences in pairs."""
    from piper import PiperVoice, SynthesisConfig

    folder.mkdir()
    voice = PiperVoice.load(prepared("voice") / Path(VOICE).name)
    for index in range(0, len(SENTENCES), 2):
        with wave.open(str(folder / f"{index}.wav"), "wb") as file:
            plain = SynthesisConfig(noise_scale=0, noise_w_scale=0)
            voice.synthesize_wav(" ".join(SENTENCES[index : index + 2]), file, plain)


TOKENIZER = ["config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"]
FOLDERS: dict[str, Callable[[Path], None]] = {
    "pages": pages,
    "speech": speech,
    "voice": partial(downloaded, "rhasspy/piper-voices", [VOICE, f"{VOICE}.json"]),
    "minilm": partial(downloaded, "Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx", *TOKENIZER]),
    "chroma": chroma_home,
    "rembg": rembg_home,
    "sentences": sentence_model,
    "sentiment": partial(
        exported, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"
    ),
    "smollm2": partial(exported, "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "t5": partial(exported, "google-t5/t5-small", "text2text-generation-with-past"),
    "whisper": partial(exported, "openai/whisper-tiny", "automatic-speech-recognition-with-past"),
}


def prepared(name: str) -> Path:
    return built(f"drop-in-{name}", FOLDERS[name])
