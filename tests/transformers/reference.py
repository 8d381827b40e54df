"""What transformers and sentence-transformers give for a model, as `zmlc` commands should print it.

Each function takes a folder or a hub name and gives one run: the command's arguments after the
artifact, and the part of its JSON that is to be compared.
"""

from typing import Any

import numpy as np
import soundfile
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, pipeline
from transformers.image_utils import load_image

Run = dict[str, Any]
F32: dict[str, Any] = {"dtype": torch.float32}


def rounded(values: Any) -> list[Any]:  # noqa: ANN401
    return np.asarray(values, dtype=np.float64).round(6).tolist()


def run(command: str, arguments: list[str], expected: object) -> Run:
    return {"command": command, "arguments": arguments, "expected": expected}


def embed(source: str, texts: list[str], prompt: str | None = None) -> Run:
    model = SentenceTransformer(source, model_kwargs=F32)
    flags = ["--prompt-name", prompt] if prompt else []
    return run("embed", flags + texts, rounded(model.encode(texts, prompt_name=prompt)))


def classify(source: str, inputs: list[str], task: str = "text-classification") -> Run:
    options = {"truncation": True} if task.startswith("text") else {}
    results = pipeline(task, source, **F32)(inputs, top_k=3, **options)
    return run("classify", ["--top-k", "3", *inputs], [{"labels": it} for it in results])


def tag(source: str, texts: list[str], entities: bool = False) -> Run:
    options = {"aggregation_strategy": "simple"} if entities else {"ignore_labels": []}
    key, label = ("entities", "entity_group") if entities else ("tokens", "entity")
    expected = [
        [
            {"label": it[label], "score": float(it["score"])}
            | {"start": int(it["start"]), "end": int(it["end"])}
            for it in parts
        ]
        for parts in pipeline("token-classification", source, **F32)(texts, **options)
    ]
    return run("classify", ["--entities"] * entities + texts, [{key: it} for it in expected])


def rerank(source: str, query: str, texts: list[str]) -> Run:
    ranked = CrossEncoder(source, model_kwargs=F32).rank(query, texts)
    expected = [{"index": int(it["corpus_id"]), "score": float(it["score"])} for it in ranked]
    return run("rerank", ["--query", query, *texts], expected)


def generate(source: str, prompt: str, count: int = 12) -> Run:
    tokenizer = AutoTokenizer.from_pretrained(source)
    is_split = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_split else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(source, attn_implementation="eager", **F32)
    ids = torch.tensor([tokenizer.encode(prompt)])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    stops = np.ravel(model.generation_config.eos_token_id)
    new = [it for it in out.sequences[0, -len(out.logits) :].tolist() if it not in stops]
    chances = [
        step[0].log_softmax(-1)[it].item() for step, it in zip(out.logits, new, strict=False)
    ]
    expected = {
        "prompt_ids": ids[0].tolist(),
        "ids": new,
        "text": tokenizer.decode(new, skip_special_tokens=True),
        "logprobs": [{"log_prob": it} for it in rounded(chances)],
    }
    flags = ["--max-tokens", str(count), "--logprobs", "0", "--prompt", prompt]
    return run("generate", flags, expected)


def embed_images(source: str, images: list[str]) -> Run:
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    model, found = transformers.AutoModel.from_pretrained(source, output_loading_info=True, **F32)
    out = model(**processor([load_image(it) for it in images], return_tensors="pt"))
    has_pooler = not any("pooler" in name for name in found["missing_keys"])
    vectors = out.pooler_output.flatten(1) if has_pooler else out.last_hidden_state[:, 0]
    return run("embed", images, rounded(vectors.detach()))


def transcribe(source: str, path: str, **options: str | bool) -> Run:
    """`path` has one channel at the model's rate."""
    extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source, **F32)
    samples, rate = soundfile.read(path, dtype="float32")
    whole = (
        {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}
    )
    features = extractor(samples, sampling_rate=rate, return_tensors="pt", **whole).input_features
    timed = bool(whole) or options.get("timestamps", False)
    out = model.generate(
        features,
        language=options.get("language"),
        task="translate" if options.get("translate") else None,
        return_timestamps=timed,
        return_segments=True,
    )
    end = model.generation_config.no_timestamps_token_id
    words = [it for it in out["sequences"][0].tolist() if it < end]
    text = AutoTokenizer.from_pretrained(source).decode(words, skip_special_tokens=True)
    expected: dict[str, Any] = {"text": text.strip()}
    if timed:
        seconds = len(samples) / rate
        expected["segments"] = [
            {key: min(float(it[key]), seconds) for key in ["start", "end"]}
            for it in out["segments"][0]
        ]
    if "language" not in options:
        token = model.detect_language(features[..., : extractor.nb_max_frames]).item()
        codes = {it: name[2:-2] for name, it in model.generation_config.lang_to_id.items()}
        expected["language"] = codes[token]
    flags = [f"--{key}" if it is True else f"--{key}={it}" for key, it in options.items()]
    return run("transcribe", [*flags, path], [expected])
