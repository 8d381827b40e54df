"""Writes cases.json for much-used hub models into the current folder, with their inputs.

Speech comes from the `espeak-ng` program, and the photographs are scikit-learn's samples.
"""

import json
import pathlib
import subprocess
import sys
from collections.abc import Callable

import making
import numpy as np
import soundfile
import tiny_decoders
import torch
from PIL import Image
from reference import (
    Run,
    classify,
    classify_with_timm,
    describe,
    detect,
    embed,
    embed_both,
    embed_images,
    generate,
    rerank,
    spell,
    tag,
    transcribe,
    zero_shot,
)
from scipy.signal import resample_poly
from sklearn.datasets import load_sample_image

TEXTS = [
    "Ada Lovelace met Charles Babbage in London, and loved it.",
    "  Die Größe des Cafés in São Paulo: 東京 🙂,\tawful   and dull! ",
    "A compiler turns models into programs that run anywhere. " * 70,
]
SPEECH = [
    "The weather will be cold tomorrow, with rain in the north.",
    "Please remember to close the window before you leave the house.",
    "Our train arrives at the station a few minutes after seven.",
    "She opened the book and started to read the first chapter.",
    "There are many small islands along the western coast.",
]
IMAGES = ["china.png", "flower.png"]


def speak(name: str, voice: str, sentences: list[str]) -> None:
    parts = []
    for sentence in sentences:
        subprocess.run(["espeak-ng", "-v", voice, "-s", "140", "-w", name, sentence], check=True)
        samples, rate = soundfile.read(name)
        parts += [resample_poly(samples, 16000, rate) * 0.8, np.zeros(8000)]
    soundfile.write(name, np.concatenate(parts), 16000)


def whisper(source: str) -> list[Run]:
    runs = [
        transcribe(source, "short.wav"),
        transcribe(source, "short.wav", language="english", timestamps=True),
        transcribe(source, "long.wav"),
        transcribe(source, "german.wav", language="de"),
        transcribe(source, "german.wav", translate=True),
    ]
    # The same words at another rate, in two channels and other formats.
    heard = [{"text": runs[0]["expected"][0]["text"]}] * 2
    return [*runs, runs[0] | {"arguments": ["short.flac", "short.mp3"], "expected": heard}]


def sentences(source: str) -> list[Run]:
    return [embed(source, TEXTS)]


def translations(source: str) -> list[Run]:
    prompts = [
        "translate English to German: The house  is wonderful. ",
        "summarize: " + TEXTS[2][:900],
    ]
    return [generate(source, prompt, 24) for prompt in prompts]


MODELS: dict[str, Callable[[str], list[Run]]] = {
    "sentence-transformers/all-mpnet-base-v2": sentences,
    "cross-encoder/ms-marco-MiniLM-L6-v2": lambda it: [rerank(it, "Who met Babbage?", TEXTS)],
    "dslim/bert-base-NER": lambda it: [tag(it, TEXTS[:2]), tag(it, TEXTS[:2], entities=True)],
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": lambda it: [classify(it, TEXTS)],
    "FacebookAI/roberta-base": sentences,
    "openai-community/gpt2": lambda it: [generate(it, text, 24) for text in TEXTS[:2]],
    "google-t5/t5-small": translations,
    "google/vit-base-patch16-224": lambda it: [classify(it, IMAGES, "image-classification")],
    "facebook/dinov2-small": lambda it: [embed_images(it, IMAGES)],
    "openai/whisper-tiny": whisper,
    "answerdotai/ModernBERT-base": sentences,
    "google/siglip-base-patch16-224": lambda it: embed_both(it, TEXTS[:2], IMAGES),
    "facebook/bart-large-mnli": lambda it: [zero_shot(it, TEXTS[:2], ["history", "food", "sport"])],
    "facebook/bart-large-cnn": lambda it: [generate(it, " ".join(SPEECH * 2), 64)],
    "timm/resnet18.a1_in1k": lambda it: [classify_with_timm(f"hf-hub:{it}", IMAGES)],
    "facebook/detr-resnet-50": lambda it: [detect(it, IMAGES, 0.1)],
    "facebook/wav2vec2-base-960h": lambda it: [spell(it, "short.wav")],
    "HuggingFaceTB/SmolVLM-256M-Instruct": lambda it: [describe(it, IMAGES[1:], "What is this?")],
    # Sisters of those.
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": sentences,
    "FacebookAI/xlm-roberta-base": sentences,
    "distilbert/distilgpt2": lambda it: [generate(it, TEXTS[0], 24)],
    "google/flan-t5-small": translations,
    "microsoft/resnet-50": lambda it: [classify(it, IMAGES, "image-classification")],
    "openai/whisper-base": lambda it: [
        transcribe(it, "short.wav"),
        transcribe(it, "short.wav", prompt="THE WEATHER, IN CAPITALS."),
    ],
}

# The references are in f32, and by default a bf16 model's values are rounded.
FLAGS = {"HuggingFaceTB/SmolVLM-256M-Instruct": "--dtype f32 --cache-dtype f32"}
FLAGS |= {"facebook/bart-large-cnn": "--cache-dtype f32"}

# Sizes at which the kernels take the fixtures' layers whole, with a prompt of several chunks.
LARGER = {"hidden_size": 96, "intermediate_size": 160, "moe_intermediate_size": 48, "head_dim": 32}
LARGER |= {"global_head_dim": 64, "kv_lora_rank": 40, "qk_nope_head_dim": 24, "v_head_dim": 32}
LARGER |= {"linear_key_head_dim": 32, "linear_value_head_dim": 80, "sliding_window": 70}
LARGER |= {"max_position_embeddings": 512, "hidden_size_per_layer_input": 16}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    Image.fromarray(load_sample_image("china.jpg")).save(IMAGES[0])
    Image.fromarray(load_sample_image("flower.jpg")[:, 150:451]).save(IMAGES[1])
    speak("short.wav", "en-us", SPEECH[:2])
    speak("long.wav", "en-us", SPEECH * 3)
    speak("german.wav", "de", ["Guten Morgen, heute ist das Wetter sehr schön."])
    wide = resample_poly(soundfile.read("short.wav")[0], 441, 160)
    for name in ["short.flac", "short.mp3"]:
        soundfile.write(name, np.stack([wide * 1.1, wide * 0.9], 1), 44100)
    cases = [
        {"source": f"hf://{name}", "flags": FLAGS.get(name, ""), "runs": runs(name)}
        for name, runs in MODELS.items()
        if all(part in name for part in sys.argv[1:])
    ]
    if all(part in "larger" for part in sys.argv[1:]):
        torch.manual_seed(0)
        tiny_decoders.recent(LARGER, " ".join(SPEECH))
        cases += [it | {"flags": "--cache-dtype f32 --batches 1"} for it in making.cases]
    pathlib.Path("cases.json").write_text(json.dumps(cases))
