"""Language models that see images."""

from typing import Any

import transformers
from making import DECODER, IMAGES, byte_pairs, case, save
from reference import describe
from tiny_decoders import DELTA, GEMMA, GLOBAL, LOCAL

Settings = dict[str, Any]
QUESTION = "the cat sat on 12345 hats?"
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
SIGLIP = TOWER | {"image_size": 12, "patch_size": 2}
QWEN: Settings = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN |= {"patch_size": 2, "out_hidden_size": 16}
STACKED = QWEN | {"num_position_embeddings": 25, "deepstack_visual_indexes": [0]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}


def template(image: str) -> str:
    part = "{{ it.text if it.type == 'text' else '" + image + "' }}"
    parts = "{% for it in turn.content %}" + part + "{% endfor %}"
    content = "{% if turn.content is string %}{{ turn.content }}{% else %}" + parts + "{% endif %}"
    return "{% for turn in messages %}<s>{{ turn.role }} " + content + "</s>{% endfor %}<s>"


def tokenizer(roles: dict[str, str], more: tuple[str, ...] = ()) -> Any:  # noqa: ANN401
    """Its special tokens are the first, in this order after the two ends."""
    inner = byte_pairs(["<s>", "</s>", *roles.values(), *more])
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.TokenizersBackend(
        tokenizer_object=inner, extra_special_tokens=roles, **ends
    )


def sighted(name: str, settings: Settings, processor: Any, sizes: Settings | None) -> None:  # noqa: ANN401
    text = DECODER | {"max_position_embeddings": 512} | settings["text_config"]
    text |= {key: it for key, it in (sizes or {}).items() if key in ["intermediate_size"]}
    save(name, "AutoModelForImageTextToText", settings | {"text_config": text})
    processor.save_pretrained(name)
    runs = [describe(name, images, QUESTION) for images in [IMAGES, IMAGES[1:], []]]
    case(name, *runs, flags="--dtype f32" + ("" if sizes else " --lengths 16"))


def qwen(sizes: Settings | None = None) -> None:
    def rope(sections: list[int]) -> Settings:
        parameters = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}
        return {"rope_parameters": parameters}

    in_turns = {"head_dim": 16} | rope([4, 2, 2])
    windows = {"window_size": 12, "fullatt_block_indexes": [1]}
    models = {
        "qwen2_vl": ("Qwen2VL", rope([1, 1, 2]), QWEN | {"embed_dim": 16, "mlp_ratio": 1}),
        "qwen2_5_vl": ("Qwen2_5_VL", rope([2, 1, 1]), QWEN | windows),
        "qwen3_vl": ("Qwen3VL", in_turns, STACKED),
        "qwen3_vl_moe": ("Qwen3VL", in_turns | EXPERTS, STACKED),
        "qwen3_5": ("Qwen3VL", DELTA | rope([1, 1, 0]), QWEN | {"num_position_embeddings": 25}),
    }
    roles = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    roles |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    ids = {f"{role}_id": at for at, role in enumerate(roles, 2)}
    for family, (kind, text, vision) in models.items():
        size = {"shortest_edge": 200, "longest_edge": 1400 if sizes else 700}
        processor = getattr(transformers, f"{kind}Processor")(
            transformers.Qwen2VLImageProcessor(patch_size=2, size=size),
            tokenizer(roles),
            getattr(transformers, kind.replace("2_5_", "2") + "VideoProcessor")(),
            chat_template=template("<|vision_start|><|image_pad|><|vision_end|>"),
        )
        settings = ids | {"model_type": family, "text_config": text, "vision_config": vision}
        sighted(f"sees_{family}", settings, processor, sizes)


def gemma(sizes: Settings | None = None) -> None:
    roles = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    text = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 12}
    text |= {"layer_types": [LOCAL, GLOBAL]}  # type: ignore[dict-item]
    settings: Settings = {"model_type": "gemma3", "mm_tokens_per_image": 9}
    settings |= {"image_token_index": 2, "boi_token_index": 3, "eoi_token_index": 4}
    settings |= {"text_config": text, "vision_config": SIGLIP}
    images = transformers.Gemma3ImageProcessor(size={"height": 12, "width": 12})
    processor = transformers.Gemma3Processor(images, tokenizer(roles), template("<|image>"), 9)
    sighted("sees_gemma3", settings, processor, sizes)

    roles |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    tower = TOWER | {"head_dim": 8, "num_key_value_heads": 1, "patch_size": 2}
    tower |= {"position_embedding_size": 64, "pooling_kernel_size": 2}
    whole = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
    for name, own, vision in [
        ("sees_gemma4", {"hidden_size_per_layer_input": 4}, {"use_clipped_linears": True}),
        ("sees_gemma4_whole", whole | {"sliding_window": 40}, {"standardize": True}),
    ]:
        settings = {"model_type": "gemma4", "image_token_id": 2, "audio_token_id": 5}
        settings |= {"text_config": GEMMA | {"layer_types": [LOCAL, GLOBAL]} | own}
        processor = transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            image_processor=transformers.Gemma4ImageProcessor(
                patch_size=2, pooling_kernel_size=2, max_soft_tokens=70
            ),
            tokenizer=tokenizer(roles, ("<|video|>",)),
            video_processor=transformers.Gemma4VideoProcessor(),
            chat_template=template("<|image|>"),
        )
        sighted(name, settings | {"vision_config": tower | vision}, processor, sizes)


def smolvlm(sizes: Settings | None = None) -> None:
    roles = {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    more = ("<global-img>", "<end_of_utterance>", "<row_1_col_1>")
    settings = {"model_type": "idefics3", "image_token_id": 2, "scale_factor": 3}
    for name, splits in [("sees_smolvlm", True), ("sees_smolvlm_whole", False)]:
        images = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 30},
            max_image_size={"longest_edge": 12},
            do_image_splitting=splits,
        )
        processor = transformers.Idefics3Processor(
            images, tokenizer(roles, more), image_seq_len=4, chat_template=template("<image>")
        )
        parts = {"text_config": {"model_type": "llama"}, "vision_config": SIGLIP}
        sighted(name, settings | parts, processor, sizes)


GROUPS = [qwen, gemma, smolvlm]
