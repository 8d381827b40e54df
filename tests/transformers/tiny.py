"""Writes a tiny random model of each family into tests/fixtures/families, with cases.json.

With the names of some groups, it writes only those.
"""

import json
import os
import pathlib
import shutil
import sys
from typing import Any

import numpy as np
import soundfile
import tiny_decoders
import tiny_others
import tiny_sight
import tiny_tuned
import tokenizers
import torch
import transformers
from making import (
    CORPUS,
    DECODER,
    IMAGES,
    LABELS,
    LAYERS,
    PROMPT,
    TEXTS,
    byte_pairs,
    case,
    cases,
    save,
    save_tokenizer,
    write,
)
from PIL import Image
from reference import classify, embed, embed_images, generate, rerank, rounded, tag, transcribe
from safetensors.torch import save_file
from tiny_gguf import write_gguf

HERE = pathlib.Path(__file__).resolve().parents[1] / "fixtures" / "families"
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5}
EXPERTS = {"hidden_size": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
DECODERS: dict[str, dict[str, Any]] = {
    "gpt2": {"model_type": "gpt2"},
    "gpt2_scaled": {"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True},
    "gemma2": GEMMA
    | {"model_type": "gemma2", "attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0},
    "gemma3": GEMMA
    | {
        "model_type": "gemma3_text",
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "phi3": {
        "model_type": "phi3",
        "sliding_window": 9,
        "original_max_position_embeddings": 64,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.5, 2.0],
            "long_factor": [3.0, 4.0, 5.0],
        },
    },
    "mixtral": EXPERTS | {"model_type": "mixtral", "num_hidden_layers": 1, "intermediate_size": 32},
    "qwen3_moe": EXPERTS
    | {
        "model_type": "qwen3_moe",
        "head_dim": 8,
        "moe_intermediate_size": 8,
        "mlp_only_layers": [0],
    },
    "yarn": {"model_type": "llama", "rope_parameters": YARN | {"rope_theta": 100.0}},
}


def decoders() -> None:
    tokenizer = byte_pairs(["<s>", "</s>"])
    for name, settings in DECODERS.items():
        model = save(name, "AutoModelForCausalLM", DECODER | settings)
        save_tokenizer(name, tokenizer)
        run = generate(name, PROMPT)
        case(name, run, flags="--lengths 8")
        if name not in ["gpt2_scaled", "qwen3_moe"]:
            write_gguf(f"{name}.gguf", model, tokenizer)
            case(f"{name}.gguf", run, flags="--lengths 8")
    # GGUF has no dense layers among sparse ones, and always normalizes.
    sparse = DECODERS["qwen3_moe"] | {"mlp_only_layers": [], "norm_topk_prob": True}
    model = save("scratch", "AutoModelForCausalLM", DECODER | sparse)
    save_tokenizer("scratch", tokenizer)
    write_gguf("qwen3_moe.gguf", model, tokenizer)
    case("qwen3_moe.gguf", generate("scratch", PROMPT), flags="--lengths 8")
    shutil.rmtree("scratch")


def older_llama() -> None:
    """Its tokenizer.json puts a space after every special token, and its class does not."""
    names = ["<s>", "</s>", "<unk>", *(f"<0x{it:02X}>" for it in range(256)), *"▁thedogas", "▁t"]
    vocab = {name: index for index, name in enumerate(names)}
    inner = transformers.LlamaTokenizer(vocab, [("▁", "t")]).backend_tokenizer
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    inner.normalizer, inner.pre_tokenizer = tokenizers.normalizers.Sequence(steps), None
    settings = DECODER | {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": len(vocab)}
    save(
        "older_llama",
        "AutoModelForCausalLM",
        settings,
        tokenizer_config={"tokenizer_class": "LlamaTokenizer"},
    )
    inner.save("older_llama/tokenizer.json", pretty=False)
    run = generate("older_llama", " the dog</s>the hat")
    del run["expected"]["text"]
    case("older_llama", run, flags="--lengths 8")


def generation_settings() -> None:
    """Each is chosen to change the plain greedy text."""
    plain = generate("phi3", PROMPT, 24)["expected"]
    prompt, ids = plain["prompt_ids"], plain["ids"]
    variants = [
        {"repetition_penalty": 1.7, "do_sample": True, "temperature": 9.0},
        {"no_repeat_ngram_size": 1},
        {"suppress_tokens": [ids[2]], "begin_suppress_tokens": [ids[0]]},
        {"bad_words_ids": [[prompt[-1], ids[0]]], "sequence_bias": [[[7], 2.5], [[7, 9], 9.0]]},
        {"eos_token_id": [ids[1], ids[5]], "min_new_tokens": 3},
        {"eos_token_id": ids[1], "min_length": len(prompt) + 3},
    ]
    shutil.copytree("phi3", "scratch")
    runs = []
    for settings in variants:
        write("scratch", {"generation_config": {"eos_token_id": 1} | settings})
        run = generate("scratch", PROMPT, 24)["expected"]
        assert run["ids"] != ids
        runs.append({"settings": {"eos_token_id": 1} | settings, "ids": run["ids"]})
    write(".", {"generation": {"prompt_ids": prompt, "runs": runs}})
    shutil.rmtree("scratch")


def cutoffs() -> None:
    """What each setting leaves of fixed scores, and a text that `typical_p` alone decides."""
    model = transformers.AutoModelForCausalLM.from_pretrained("phi3", dtype=torch.float32)
    logits, prompt = [0.3, 2.0, -1.0, 1.2, 0.0, 1.6, -2.5, 0.7, -0.4, 0.9], torch.tensor([[5, 6]])
    fixed = torch.tensor([logits + [-np.inf] * (model.config.vocab_size - len(logits))])
    variants: list[dict[str, float]] = [
        {"typical_p": 0.4},
        {"epsilon_cutoff": 0.08},
        {"epsilon_cutoff": 0.9},
        {"eta_cutoff": 0.1},
        {"top_h": 0.7},
        {"top_h": 0.7, "top_k": 3},
        {"top_p": 0.9, "typical_p": 0.8, "epsilon_cutoff": 0.11, "temperature": 2.0},
        {"min_p": 0.2, "eta_cutoff": 0.3},
    ]
    plain = {"do_sample": True, "top_k": 0, "return_dict_in_generate": True, "output_scores": True}
    runs = []
    for settings in variants:
        options = plain | settings | {"logits_processor": [lambda *_: fixed.clone()]}
        scores = model.generate(prompt, max_new_tokens=1, **options).scores[0][0]
        runs.append({"settings": settings, "shares": rounded(scores.softmax(0)[: len(logits)])})
    typical = model.generate(prompt, max_new_tokens=8, typical_p=1e-6, **plain).sequences[0]
    write(".", {"cutoffs": {"logits": logits, "runs": runs, "typical": typical.tolist()}})


def long_rope() -> None:
    """Texts that stay within the original 64 tokens, cross them or start past them."""
    factors = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0, 4.0, 5.0, 6.0]}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 64}
    prompt, models = torch.randint(2, 288, (1, 70)), {}
    for name, changes in [("phi3", {}), ("yarn", {"rope_parameters": rope | factors})]:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, eos_token_id=None, **changes
        )
        runs = []
        for length in [40, 70, 60, 64, 65]:
            out = model.generate(
                prompt[:, :length],
                max_new_tokens=8,
                return_dict_in_generate=True,
                output_logits=True,
            )
            best = torch.cat(out.logits).log_softmax(-1).max(-1)
            runs.append({"length": length, "ids": best[1].tolist(), "log_probs": rounded(best[0])})
        models[name] = {"changes": changes, "runs": runs}
    write(".", {"long_rope": {"prompt": prompt[0].tolist(), "models": models}})


def pieces() -> list[tuple[str, float]]:
    words = [f"▁{word}" for word in CORPUS.split()] + list(CORPUS + "T▁")
    return [(piece, -1 - index / 7) for index, piece in enumerate(dict.fromkeys(words))]


def encoder(name: str, family: str, head: str, **settings: object) -> None:
    """Only XLM-RoBERTa gets a tokenizer.json, and the others the older files."""
    ends, config = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], {"model_max_length": 40}
    pathlib.Path(name).mkdir()
    if family == "roberta":
        inner = byte_pairs(ends)
        inner.model.save(name)
        size = inner.get_vocab_size()
    elif family == "xlm-roberta":
        tokenizer = transformers.XLMRobertaTokenizer([(it, 0.0) for it in ends] + pieces())
        tokenizer.backend_tokenizer.save(f"{name}/tokenizer.json", pretty=False)
        size = len(tokenizer)
    else:
        first = ends if family == "mpnet" else ["[PAD]", "[CLS]", "[SEP]", "[MASK]"]
        words = [*first, "[UNK]", *dict.fromkeys(CORPUS.split()), "ou", "##s", "dog", "The", ","]
        words = list(dict.fromkeys(words))
        pathlib.Path(name, "vocab.txt").write_text("\n".join(words) + "\n")
        size, config["do_lower_case"] = len(words), family != "bert"
    sizes = {"vocab_size": size, "max_position_embeddings": 42, "hidden_dim": 16}
    kind = "AutoModel" + head
    save(name, kind, LAYERS | sizes | {"model_type": family} | settings, tokenizer_config=config)


def encoders() -> None:
    flags = "--lengths 40 --batches 3"
    for family in ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"]:
        text, tokens = f"{family}_text", f"{family}_tokens"
        kind = {"problem_type": "multi_label_classification"} if family == "roberta" else {}
        encoder(text, family, "ForSequenceClassification", **LABELS | kind)
        case(text, classify(text, TEXTS), flags=flags)
        encoder(tokens, family, "ForTokenClassification", **LABELS)
        case(tokens, tag(tokens, TEXTS), tag(tokens, TEXTS, entities=True), flags=flags)
    case("mpnet_text", embed("mpnet_text", TEXTS), flags=f"{flags} --embed")
    encoder("reranker", "bert", "ForSequenceClassification", num_labels=1)
    case("reranker", rerank("reranker", "the cat sat on the hats", TEXTS), flags=flags)

    encoder("sentences", "roberta", "")
    stages = ["Transformer", "Pooling", "Dense", "Dense", "Normalize"]
    modules = [
        {"idx": index, "name": str(index), "type": f"sentence_transformers.models.{stage}"}
        | {"path": f"{index}_{stage}" if index else ""}
        for index, stage in enumerate(stages)
    ]
    modes = {f"pooling_mode_{it}": True for it in ["cls_token", "weightedmean_tokens"]}
    prompts = {"prompts": {"query": "the cat: ", "document": "hats "}}
    files = {
        "modules": modules,
        "config_sentence_transformers": prompts | {"default_prompt_name": "document"},
        "1_Pooling/config": modes | {"word_embedding_dimension": 16, "include_prompt": False},
        "2_Dense/config": {"in_features": 32, "out_features": 8},
        "3_Dense/config": {"in_features": 8, "out_features": 8, "bias": False}
        | {"activation_function": "torch.nn.modules.linear.Identity", "use_residual": True},
    }
    write("sentences", files)
    first = {"linear.weight": torch.randn(8, 32) / 6, "linear.bias": torch.randn(8)}
    save_file(first, "sentences/2_Dense/model.safetensors")
    torch.save({"linear.weight": torch.randn(8, 8)}, "sentences/3_Dense/pytorch_model.bin")
    case("sentences", embed("sentences", TEXTS), embed("sentences", TEXTS, "query"), flags=flags)


def t5() -> None:
    tokenizer = transformers.T5Tokenizer(
        [(it, 0.0) for it in ["<pad>", "</s>", "<unk>"]] + pieces()
    )
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_heads": 3, "num_layers": 2}
    sizes |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}
    sizes |= {"vocab_size": len(tokenizer), "decoder_start_token_id": 0}
    flan = {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}
    for name, settings in [("t5", {}), ("flan_t5", flan | {"tie_word_embeddings": False})]:
        model = save(name, "AutoModelForSeq2SeqLM", {"model_type": "t5"} | sizes | settings)
        if settings:
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.shared.weight) / 4)
            weights = {key: it.bfloat16().clone() for key, it in model.state_dict().items()}
            save_file(weights, f"{name}/model.safetensors", {"format": "pt"})
        tokenizer.backend_tokenizer.save(f"{name}/tokenizer.json", pretty=False)
        runs = [generate(name, text, 20) for text in TEXTS[1:]]
        case(name, *runs, flags="--context 96 --lengths 16")


def whisper() -> None:
    inner = byte_pairs([])
    names = "endoftext startoftranscript en de fr translate transcribe notimestamps".split()
    inner.add_special_tokens([f"<|{name}|>" for name in names])
    inner.add_tokens([f"<|{index / 50:.2f}|>" for index in range(51)])
    ids = {name: inner.token_to_id(f"<|{name}|>") for name in names}
    ends = {f"{role}_token_id": ids["endoftext"] for role in ["bos", "eos", "pad"]}
    ends["decoder_start_token_id"] = ids["startoftranscript"]
    settings = ends | {"model_type": "whisper", "vocab_size": inner.get_vocab_size(), "d_model": 16}
    settings |= {"num_mel_bins": 20, "max_source_positions": 50, "max_target_positions": 20}
    for side in ["encoder", "decoder"]:
        settings |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    generation = ends | {
        "is_multilingual": True,
        "lang_to_id": {f"<|{it}|>": ids[it] for it in ["en", "de", "fr"]},
        "task_to_id": {it: ids[it] for it in ["translate", "transcribe"]},
        "forced_decoder_ids": [[1, None], [2, ids["transcribe"]]],
        "no_timestamps_token_id": ids["notimestamps"],
        "max_initial_timestamp_index": 9,
        "max_length": 20,
        "suppress_tokens": [*range(94, 256), *(ids[it] for it in names[1:-1])],
        "begin_suppress_tokens": [ids["endoftext"]],
    }
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 20}
    files = {"generation_config": generation, "preprocessor_config": features | {"chunk_length": 1}}
    settings |= {"begin_suppress_tokens": None, "tie_word_embeddings": False}
    model = save("whisper", "AutoModelForSpeechSeq2Seq", settings, **files)
    save_tokenizer("whisper", inner)
    time = np.arange(41_234) / 16000
    sound = np.sin(3000 * time**2) * np.exp(-time) + 0.1 * np.sin(9000 * time)
    soundfile.write("long.flac", sound / 8, 16000)
    soundfile.write("short.flac", sound[:9000] / 8, 16000)
    case(
        "whisper",
        transcribe("whisper", "short.flac"),
        transcribe("whisper", "short.flac", language="german", translate=True),
        transcribe("whisper", "short.flac", language="fr", timestamps=True),
        transcribe("whisper", "long.flac"),
    )
    extractor = transformers.AutoFeatureExtractor.from_pretrained("whisper")
    # These frames need no padding, once the first two are dropped.
    samples = np.pad(soundfile.read("long.flac", dtype="float32")[0][:16240], (120, 0))
    features = extractor(samples, sampling_rate=16000, truncation=False, return_tensors="pt")
    logits = model(
        features.input_features[..., 2:102], decoder_input_ids=torch.arange(3)[None]
    ).logits
    write(".", {"whisper": rounded(logits[0, :, :32])})
    # A quarter second of 440 Hz, whose two channels average to an amplitude of 0.5.
    tone = np.sin(2 * np.pi * 440 * np.arange(11025) / 44100)[:, None] * [0.7, 0.3]
    for name in ["tone.flac", "tone.mp3"]:
        soundfile.write(name, tone, 44100)


def vision() -> None:
    random = np.random.default_rng(0)
    Image.fromarray(random.integers(0, 256, (23, 61, 3), np.uint8)).save(IMAGES[0])
    Image.fromarray(random.integers(0, 256, (19, 7, 4), np.uint8)).save(IMAGES[1])
    vit = LAYERS | LABELS | {"model_type": "vit", "image_size": 12, "patch_size": 4}
    dino = vit | {"model_type": "dinov2", "image_size": 20, "mlp_ratio": 1}
    resnet = LABELS | {
        "model_type": "resnet",
        "embedding_size": 4,
        "hidden_sizes": [8],
        "depths": [1],
    }
    square = {"image_processor_type": "ViTImageProcessor", "size": 12}
    cropped = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 14}}
    cropped |= {"crop_size": {"height": 12, "width": 16}, "image_std": 0.3}
    shrunk = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 15, "crop_pct": 0.8}
    for name, settings, processor in [
        ("vit", vit, square),
        ("dinov2", dino, cropped),
        ("resnet", resnet, shrunk),
    ]:
        base = f"{name}_base"
        save(name, "AutoModelForImageClassification", settings, preprocessor_config=processor)
        case(name, classify(name, IMAGES, "image-classification"))
        swiglu = {"use_swiglu_ffn": name == "dinov2"}
        save(base, "AutoModel", settings | swiglu, preprocessor_config=processor)
        case(base, embed_images(base, IMAGES), flags="--batches 3")
    case("vit", embed_images("vit", IMAGES), flags="--embed")


if __name__ == "__main__":
    text = [decoders, older_llama, generation_settings, cutoffs, long_rope, encoders, t5]
    groups = [*text, whisper, vision, *tiny_decoders.GROUPS, *tiny_sight.GROUPS]
    groups += [*tiny_tuned.GROUPS, *tiny_others.GROUPS]
    if not sys.argv[1:]:
        shutil.rmtree(HERE, ignore_errors=True)
        HERE.mkdir()
    os.chdir(HERE)
    torch.set_grad_enabled(False)
    for group in groups:
        if group.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            group()
    listed, sources = pathlib.Path("cases.json"), {it["source"] for it in cases}
    older = json.loads(listed.read_text()) if listed.exists() else []
    kept = [
        it for it in older if it["source"] not in sources and pathlib.Path(it["source"]).exists()
    ]
    listed.write_text("[\n" + ",\n".join(map(json.dumps, kept + cases)) + "\n]\n")
