"""What the scripts that write tiny models have in common."""

import json
import pathlib
from typing import Any

import tokenizers
import torch
import transformers
from reference import Run
from transformers import AutoConfig, PreTrainedModel

CORPUS = "the cat sat on the mat, and the dog ate 12345 of the cat's hats. Où est le thé?"
TEXTS = ["The dogs sat on a mat, Où?", " hats  of <pad> thé ", "the cat sat on the dog " * 12]
PROMPT = "the dog's hat sat on 12345 cats, où est 🙂 the mat and the thé"
IMAGES = ["wide.png", "tall.png"]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
LAYERS = SIZES | {"num_hidden_layers": 2, "layer_norm_eps": 0.01}
LABELS = {"id2label": dict(enumerate(["O", "B-PET", "I-PET", "I-HAT"]))}
DECODER = LAYERS | {
    "vocab_size": 288,
    "num_key_value_heads": 1,
    "max_position_embeddings": 96,
    "rms_norm_eps": 0.01,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
SCALES = ("weight", "running_var", "lambda1", "scale", "layer_scalar", "gamma")
cases: list[dict[str, Any]] = []


def case(source: str, *runs: Run, flags: str = "") -> None:
    cases.append({"source": source, "flags": flags, "runs": runs})


def save(name: str, kind: str, settings: dict[str, Any], **files: object) -> PreTrainedModel:
    model = getattr(transformers, kind).from_config(AutoConfig.for_model(**settings))
    randomize(model)
    model.bfloat16().save_pretrained(name)
    write(name, files)
    return model.float().eval()


def randomize(model: torch.nn.Module) -> None:
    """The default initialization leaves norms at 1 and biases at 0, which would hide mistakes."""
    for key, value in model.state_dict().items():
        if value.is_floating_point():
            spread = value.shape[-1] ** -0.5 if value.dim() in (2, 3) else 0.2
            spread = (
                value[0].numel() ** -0.5 if value.dim() > 3 and value[0].numel() > 48 else spread
            )
            spread *= 3 if "encoder_attn" in key and value.dim() == 2 else 1
            is_scale = value.dim() == 1 and key.endswith(SCALES)
            middle = {"_min": -1.5, "_max": 1.5}.get(key[-4:], is_scale)
            value.copy_((torch.randn_like(value) * spread + middle).bfloat16())


def write(name: str, files: dict[str, Any]) -> None:
    for stem, content in files.items():
        path = pathlib.Path(name, f"{stem}.json")
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content) + "\n")


def byte_pairs(special: list[str]) -> tokenizers.Tokenizer:
    inner, steps = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    inner.pre_tokenizer = steps.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = steps.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=288, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([CORPUS], trainer)
    return inner


def save_tokenizer(name: str, inner: tokenizers.Tokenizer) -> None:
    inner.save(f"{name}/tokenizer.json", pretty=False)
    write(name, {"tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast"}})
