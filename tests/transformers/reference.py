"""What transformers and sentence-transformers give for a model, as `zmlc` commands should print it.

Each function takes a folder or a hub name and gives one run: the command's arguments after the
artifact, and the part of its JSON that is to be compared.
"""

from typing import Any

import numpy as np
import soundfile
import timm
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


def zero_shot(source: str, inputs: list[str], labels: list[str], multi_label: bool = False) -> Run:
    """Of images, if `inputs` are PNG files."""
    if inputs[0].endswith(".png"):
        results = pipeline("zero-shot-image-classification", source, **F32)(
            inputs, candidate_labels=labels
        )
    else:
        classifier = pipeline("zero-shot-classification", source, **F32)
        each = [classifier(it, labels, multi_label=multi_label) for it in inputs]
        pairs = [zip(it["labels"], it["scores"], strict=True) for it in each]
        results = [[{"label": label, "score": score} for label, score in it] for it in pairs]
    flags = ["--labels", ",".join(labels)] + ["--multi-label"] * multi_label
    return run("classify", flags + inputs, [{"labels": it} for it in results])


def generate(source: str, prompt: str, count: int = 12, model: Any = None) -> Run:  # noqa: ANN401
    """With the tokenizer of `source`, and its model unless one is given."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    if model is None:
        is_split = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
        kind = transformers.AutoModelForSeq2SeqLM if is_split else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(source, attn_implementation="eager", **F32)
    ids = torch.tensor([tokenizer.encode(prompt)])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return continued(model, tokenizer, inputs, count, ["--prompt", prompt])


def describe(source: str, images: list[str], prompt: str, count: int = 8) -> Run:
    """A turn of the user's with some images, and then text."""
    processor = transformers.AutoProcessor.from_pretrained(source)
    kind = transformers.AutoModelForImageTextToText
    model = kind.from_pretrained(source, attn_implementation="eager", **F32)
    parts = [{"type": "image", "image": load_image(it)} for it in images]
    turn = {"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([turn], add_generation_prompt=True, **options)
    flags = [f"--image={it}" for it in images] + ["--chat", "--prompt", prompt]
    return continued(model, processor.tokenizer, inputs, count, flags)


def continued(model: Any, tokenizer: Any, inputs: Any, count: int, flags: list[str]) -> Run:  # noqa: ANN401
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(**inputs, max_new_tokens=count, **options)
    start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    stops = np.ravel(model.generation_config.eos_token_id)
    new = [it for it in out.sequences[0, start:].tolist() if it not in stops]
    rows = out.beam_indices[0] if "beam_indices" in out else [0] * len(new)
    steps = zip(out.logits, rows, new, strict=False)
    chances = [step[row].log_softmax(-1)[it].item() for step, row, it in steps]
    expected = {
        "prompt_ids": inputs["input_ids"][0].tolist(),
        "ids": new,
        "text": tokenizer.decode(new, skip_special_tokens=True),
        "logprobs": [{"log_prob": it} for it in rounded(chances)],
    }
    return run("generate", ["--max-tokens", str(count), "--logprobs", "0", *flags], expected)


def embed_both(source: str, texts: list[str], images: list[str]) -> list[Run]:
    """CLIP's or SigLIP's features."""
    processor = transformers.AutoProcessor.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source, **F32)
    length = model.config.text_config.max_position_embeddings
    options = {"padding": "max_length", "max_length": length, "truncation": True}
    read = model.get_text_features(**processor.tokenizer(texts, return_tensors="pt", **options))
    pixels = processor.image_processor([load_image(it) for it in images], return_tensors="pt")
    seen = model.get_image_features(**pixels)
    return [
        run("embed", texts, rounded(read.pooler_output)),
        run("embed", ["--images", *images], rounded(seen.pooler_output)),
    ]


def classify_with_timm(source: str, images: list[str]) -> Run:
    model = timm.create_model(source, pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    best = model(torch.stack([prepare(load_image(it)) for it in images])).topk(3)
    pairs = [
        zip(a, b, strict=True) for a, b in zip(best[1].tolist(), rounded(best[0]), strict=True)
    ]
    expected = [{"labels": [{"index": at, "logit": logit} for at, logit in it]} for it in pairs]
    return run("classify", ["--top-k", "3", *images], expected)


def detect(source: str, images: list[str], threshold: float) -> Run:
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    model = transformers.AutoModelForObjectDetection.from_pretrained(source, **F32)
    expected = []
    for image in map(load_image, images):
        out = model(**processor(image, return_tensors="pt"))
        [found] = processor.post_process_object_detection(out, threshold, [image.size[::-1]])
        each = zip(*(found[it].tolist() for it in ["scores", "labels", "boxes"]), strict=True)
        objects = [
            {"label": model.config.id2label[at], "score": round(score, 6), "box": rounded(box)}
            for score, at, box in sorted(each, reverse=True)
        ]
        assert objects
        expected.append({"objects": objects})
    return run("detect", ["--threshold", str(threshold), *images], expected)


def spell(source: str, path: str) -> Run:
    """wav2vec2's words, with their times. `path` has one channel at the model's rate."""
    recognizer = pipeline("automatic-speech-recognition", source, **F32)
    out = recognizer(soundfile.read(path, dtype="float32")[0], return_timestamps="word")
    words = [
        dict(zip(["start", "end"], rounded(it["timestamp"]), strict=True)) for it in out["chunks"]
    ]
    return run("transcribe", ["--timestamps", path], [{"text": out["text"], "segments": words}])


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
        prompt_ids=AutoTokenizer.from_pretrained(source).get_prompt_ids(options["prompt"], "pt")
        if "prompt" in options
        else None,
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
