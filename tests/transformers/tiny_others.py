"""ModernBERT, Qwen3's encoders, BART, CLIP, SigLIP, timm's models, DETR and wav2vec2."""

import json
import pathlib
import shutil
from typing import Any

import timm
import tokenizers
import transformers
from making import (
    DECODER,
    IMAGES,
    LABELS,
    LAYERS,
    SIZES,
    TEXTS,
    byte_pairs,
    case,
    randomize,
    save,
    write,
)
from reference import (
    classify,
    classify_with_timm,
    detect,
    embed,
    embed_both,
    generate,
    rerank,
    spell,
    tag,
    zero_shot,
)
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder

Settings = dict[str, Any]
ENDS = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "vocab_size": 288}
CANDIDATES = ["a cat", "hats", "the dog"]
LONG = "the cat sat on the dog, où 12345 hats ate " * 20


def framing(length: int, **options: object) -> Any:  # noqa: ANN401
    """A tokenizer that puts its two ends around each text."""
    inner = byte_pairs(list(ENDS.values()))
    inner.post_processor = tokenizers.processors.RobertaProcessing(
        ("</s>", 2), ("<s>", 0), False, False
    )
    kind = transformers.TokenizersBackend
    return kind(tokenizer_object=inner, model_max_length=length, **ENDS, **options)


def modernbert() -> None:
    settings = LAYERS | IDS | {"model_type": "modernbert", "local_attention": 6, "norm_eps": 0.01}
    biased = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "classifier_bias": True}
    flags, texts = "--lengths 16 --batches 2", [*TEXTS, LONG]
    for name, kind, own in [
        ("modernbert", "AutoModel", {"global_rope_theta": 50.0, "local_rope_theta": 9.0}),
        ("modernbert_text", "AutoModelForSequenceClassification", {"classifier_pooling": "mean"}),
        ("modernbert_tokens", "AutoModelForTokenClassification", biased),
    ]:
        save(name, kind, settings | LABELS | own)
        framing(150).save_pretrained(name)
    case("modernbert", embed("modernbert", texts), flags=flags)
    case("modernbert_text", classify("modernbert_text", texts), flags=flags)
    case("modernbert_tokens", tag("modernbert_tokens", TEXTS[:1]), flags=flags)


def qwen3() -> None:
    settings = DECODER | IDS | {"model_type": "qwen3", "head_dim": 8}
    flags = "--lengths 16 --batches 2"
    save("qwen3_embedding", "AutoModel", settings)
    framing(70).save_pretrained("qwen3_embedding")
    stages = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(stages.items())
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode": "lasttoken"}
    prompts = {"prompts": {"query": "the cat: "}}
    files = {
        "modules": modules,
        "1_Pooling/config": pooling,
        "config_sentence_transformers": prompts,
    }
    write("qwen3_embedding", files)
    runs = [embed("qwen3_embedding", TEXTS, it) for it in [None, "query"]]
    case("qwen3_embedding", *runs, flags=flags)

    turn = "{{ messages | selectattr('role', 'eq', '%s') | map(attribute='content') | join }}"
    template = f"<s>{turn % 'system'}: {turn % 'query'}<pad>{turn % 'document'}</s>the"
    save("scratch", "AutoModelForCausalLM", settings | {"vocab_size": 290})
    tokenizer = framing(90, chat_template=template)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained("scratch")
    model = CrossEncoder("scratch", prompts={"query": "hats"}, default_prompt_name="query")
    model.save_pretrained("qwen3_reranker", create_model_card=False)
    shutil.rmtree("scratch")
    texts = [TEXTS[0], "the mat", "the cat sat on the dog " * 3]
    case("qwen3_reranker", rerank("qwen3_reranker", "the cat", texts), flags=flags)
    save("qwen3_text", "AutoModelForSequenceClassification", settings | LABELS)
    framing(70).save_pretrained("qwen3_text")
    case("qwen3_text", classify("qwen3_text", TEXTS), flags=flags)


def sides(width: int) -> Settings:
    each = {"layers": 2, "attention_heads": 2, "ffn_dim": width}
    both = {f"{side}_{key}": it for side in ["encoder", "decoder"] for key, it in each.items()}
    return both | {"d_model": width}


def bart() -> None:
    settings = IDS | sides(16) | {"model_type": "bart", "max_position_embeddings": 96}
    usual = {"decoder_start_token_id": 2, "eos_token_id": 2, "forced_eos_token_id": 2}
    summary = {"forced_bos_token_id": 0, "min_length": 6, "no_repeat_ngram_size": 2}
    searches = {
        "bart": {},
        "bart_beams": summary | {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True},
        "bart_patient": {"num_beams": 3, "length_penalty": 0.6, "repetition_penalty": 1.5},
        "bart_exhaustive": {"num_beams": 2, "early_stopping": "never", "no_repeat_ngram_size": 1},
    }
    for name, search in searches.items():
        model = save(name, "AutoModelForSeq2SeqLM", settings | {"scale_embedding": name == "bart"})
        # So that some beams end early.
        model.final_logits_bias[0, 2] = 1.5
        model.bfloat16().save_pretrained(name)
        write(name, {"generation_config": usual | search})
        framing(96).save_pretrained(name)
        case(
            name,
            *(generate(name, text, 14) for text in [*TEXTS[:2], LONG[:150]]),
            flags="--lengths 16",
        )
    labels = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
    labels |= {"label2id": {it: at for at, it in labels["id2label"].items()}}  # type: ignore[misc]
    save("bart_entailment", "AutoModelForSequenceClassification", settings | labels)
    framing(96).save_pretrained("bart_entailment")
    runs = [zero_shot("bart_entailment", TEXTS[:1], CANDIDATES, it) for it in [False, True]]
    flags = "--lengths 48 --batches 3"
    case("bart_entailment", classify("bart_entailment", TEXTS[::2]), *runs, flags=flags)


def clip() -> None:
    text = SIZES | IDS | {"num_hidden_layers": 2}
    vision = SIZES | {"num_hidden_layers": 2, "image_size": 12, "patch_size": 4}
    square = {"height": 12, "width": 12}
    cropped = transformers.CLIPImageProcessor(size={"shortest_edge": 14}, crop_size=square)
    inner = byte_pairs(["<s>", "<pad>", "<unk>", "</s>"])
    inner.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 3), ("<s>", 0))
    ending = transformers.TokenizersBackend(tokenizer_object=inner, **ENDS)
    unmasked = framing(64, model_input_names=["input_ids"])
    for name, kind, images, tokenizer, own in [
        ("clip", "CLIP", cropped, ending, {"max_position_embeddings": 40, "eos_token_id": 3}),
        ("siglip", "Siglip", transformers.SiglipImageProcessor(size=square), unmasked, {}),
    ]:
        settings = {"model_type": name, "projection_dim": 8, "vision_config": vision}
        save(name, "AutoModel", settings | {"text_config": text | own})
        getattr(transformers, f"{kind}Processor")(images, tokenizer).save_pretrained(name)
        runs = [*embed_both(name, TEXTS, IMAGES), zero_shot(name, IMAGES, CANDIDATES)]
        case(name, *runs, flags="--batches 2")


def of_timm(architecture: str, side: int, **arguments: object) -> None:
    name, model = (
        f"timm_{architecture}",
        timm.create_model(architecture, num_classes=5, **arguments),
    )
    randomize(model)
    for key, value in model.state_dict().items():
        # A deep network's values would grow without bound.
        value.mul_(0.5 if key.endswith(("bn2.weight", "bn3.weight")) else 1)
    described = model.pretrained_cfg | {"input_size": [3, side, side], "num_classes": 5}
    kept = ["input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std", "num_classes"]
    config = {"architecture": architecture, "num_classes": 5, "model_args": arguments}
    write(name, {"config": config | {"pretrained_cfg": {key: described[key] for key in kept}}})
    save_file(model.bfloat16().state_dict(), f"{name}/model.safetensors")
    case(name, classify_with_timm(f"local-dir:{name}", IMAGES))


def timms() -> None:
    of_timm("resnet18", 33, layers=[1, 1, 1, 1], channels=[4, 4, 8, 8])
    of_timm("convnext_tiny", 32, depths=[1, 1, 2, 1], dims=[8, 8, 8, 8])
    of_timm("convnextv2_atto", 64, depths=[1, 1, 1, 1], dims=[8, 8, 8, 8])
    of_timm("vit_tiny_patch16_224", 12, depth=2, embed_dim=12, img_size=12, patch_size=4)
    of_timm("tf_efficientnetv2_s", 37, channel_multiplier=0.02, depth_multiplier=0.15)


def detr() -> None:
    backbone = {"model_type": "resnet", "embedding_size": 4, "hidden_sizes": [8, 8]}
    backbone |= {"depths": [1, 1], "out_features": ["stage2"]}
    settings = sides(16) | LABELS | {"model_type": "detr", "num_queries": 5}
    size = {"shortest_edge": 30, "longest_edge": 70}
    processor = {"image_processor_type": "DetrImageProcessor", "size": size}
    settings |= {"backbone_config": backbone}
    save("detr", "AutoModelForObjectDetection", settings, preprocessor_config=processor)
    case("detr", detect("detr", IMAGES, 0.1))


def wav2vec2() -> None:
    letters = {it: at for at, it in enumerate(["<pad>", "|", *"ETAO"])}
    settings: Settings = LAYERS | {"model_type": "wav2vec2", "vocab_size": len(letters)}
    settings |= {"conv_dim": [8] * 3, "conv_stride": [10, 8, 4], "conv_kernel": [12, 9, 4]}
    settings |= {"num_conv_pos_embeddings": 6, "num_conv_pos_embedding_groups": 2}
    stable = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
    for name, own in [
        ("wav2vec2", {}),
        ("wav2vec2_stable", stable | {"num_conv_pos_embeddings": 5}),
    ]:
        save(name, "AutoModelForCTC", settings | own)
        pathlib.Path(name, "vocab.json").write_text(json.dumps(letters))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(f"{name}/vocab.json", do_lower_case=bool(own))
        extractor = transformers.Wav2Vec2FeatureExtractor()
        transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(name)
        case(name, spell(name, "short.flac"), spell(name, "long.flac"))


GROUPS = [modernbert, qwen3, bart, clip, timms, detr, wav2vec2]
