"""What `drop_ins` does with each library, through its public interface. A use loads, and gives its work."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.accuracy.drop_in_inputs import SENTENCES, TEXTS, VOICE, prepared, system_files

NEW_TOKENS = 32


class Answer(NamedTuple):
    """For one input. `exact` must be equal on both engines, and `numbers` close."""

    exact: Any
    numbers: Any = ()


Work = Callable[[], list[Answer]]


def embeddings(vectors: Any) -> list[Answer]:
    return [Answer(np.shape(vector), np.asarray(vector)) for vector in vectors]


def optimum_features() -> Work:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(prepared("minilm"))
    tokenize = partial(AutoTokenizer.from_pretrained(prepared("minilm")), padding=True, return_tensors="pt")
    return lambda: embeddings(model(**tokenize(TEXTS)).last_hidden_state)


def optimum_classification() -> Work:
    from optimum.onnxruntime import ORTModelForSequenceClassification
    from transformers import pipeline

    model = ORTModelForSequenceClassification.from_pretrained(prepared("sentiment"))
    classify = pipeline("text-classification", model, tokenizer=str(prepared("sentiment")))
    return lambda: [Answer(x["label"], [x["score"]]) for x in classify(TEXTS)]


def optimum_generation(kind: str, folder: str, prefix: str, use_io_binding: bool) -> Work:
    import optimum.onnxruntime
    from transformers import AutoTokenizer

    model = getattr(optimum.onnxruntime, kind).from_pretrained(
        prepared(folder), use_io_binding=use_io_binding
    )
    tokenizer = AutoTokenizer.from_pretrained(prepared(folder))

    def reply(text: str) -> Answer:
        prompt = tokenizer(prefix + text, return_tensors="pt")
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1, "use_cache": True}
        result = model.generate(**prompt, **options, return_dict_in_generate=True, output_logits=True)
        return Answer(result.sequences.tolist(), [step.max().item() for step in result.logits])

    return lambda: list(map(reply, TEXTS[1:3]))


def sentence_transformers() -> Work:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(prepared("sentences")), backend="onnx")
    return lambda: embeddings(model.encode(TEXTS, batch_size=8))


def onnx_asr() -> Work:
    from onnx_asr import load_model

    model = load_model("whisper", prepared("whisper"))
    return lambda: [Answer(model.recognize(path)) for path in sorted(prepared("speech").iterdir())]


def magika() -> Work:
    from magika import Magika

    model, files = Magika(), system_files()
    return lambda: [
        Answer((str(x.dl.label), str(x.output.label)), [x.score]) for x in model.identify_paths(files)
    ]


def rapidocr() -> Work:
    from rapidocr import RapidOCR

    read, images = RapidOCR(params={"Global.log_level": "error"}), sorted(prepared("pages").iterdir())
    return lambda: [Answer((page.txts, page.boxes.tolist()), page.scores) for page in map(read, images)]


def piper() -> Work:
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(prepared("voice") / Path(VOICE).name)
    plain = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # the engines draw other noise
    return lambda: embeddings(x.audio_float_array for x in voice.synthesize(" ".join(SENTENCES[:4]), plain))


def fastembed() -> Work:
    from fastembed import TextEmbedding

    model = TextEmbedding(
        "sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(prepared("minilm"))
    )
    return lambda: embeddings(model.embed(TEXTS))


def chroma() -> Work:
    from chromadb.utils.embedding_functions import ONNXMiniLM_L6_V2

    embed = ONNXMiniLM_L6_V2()
    embed.DOWNLOAD_PATH = prepared("chroma")
    return lambda: embeddings(embed(TEXTS[:8]))


def silero() -> Work:
    import torch
    from scipy.io import wavfile
    from scipy.signal import resample_poly
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, recordings = load_silero_vad(onnx=True), map(wavfile.read, sorted(prepared("speech").iterdir()))
    sounds = [torch.tensor(resample_poly(x / 2**15, 16000, rate)).float() for rate, x in recordings]
    return lambda: [
        Answer(get_speech_timestamps(x, model), model.audio_forward(x, 16000).numpy()) for x in sounds
    ]


def rembg() -> Work:
    from PIL import Image
    from rembg import new_session, remove

    os.environ["U2NET_HOME"] = str(prepared("rembg"))
    session = new_session("u2net_custom", model_path=str(prepared("rembg") / "unet.onnx"))
    images = [Image.open(path).convert("RGB") for path in sorted(prepared("pages").iterdir())[:2]]
    return lambda: embeddings(np.asarray(remove(x, session=session, only_mask=True)) / 255 for x in images)


class Use(NamedTuple):
    load: Callable[[], Work]
    folders: tuple[str, ...] = ()  # of `drop_in_inputs`, which are made before either engine starts
    tolerance: float = 1e-3


DECODER = partial(optimum_generation, "ORTModelForCausalLM", "smollm2", "")
TRANSLATOR = partial(optimum_generation, "ORTModelForSeq2SeqLM", "t5", "translate English to German: ")
USES = {
    "optimum-features": Use(optimum_features, ("minilm",)),
    "optimum-classification": Use(optimum_classification, ("sentiment",)),
    "optimum-generation": Use(partial(DECODER, False), ("smollm2",)),
    "optimum-generation-bound": Use(partial(DECODER, True), ("smollm2",)),
    "optimum-translation-bound": Use(partial(TRANSLATOR, True), ("t5",)),
    "sentence-transformers": Use(sentence_transformers, ("sentences",)),
    "onnx-asr": Use(onnx_asr, ("whisper", "speech")),
    "magika": Use(magika),
    "rapidocr": Use(rapidocr, ("pages",)),
    "piper": Use(piper, ("voice",)),
    "fastembed": Use(fastembed, ("minilm",)),
    "chroma": Use(chroma, ("chroma",)),
    "silero-vad": Use(silero, ("speech",)),
    "rembg": Use(rembg, ("rembg", "pages"), 2.5 / 255),  # a mask is cut to 8 bits, and then enlarged
}
