"""Writing GGUF files, and converting a SmolLM2 checkpoint to one."""

import contextlib
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import gguf
import numpy as np
import safetensors


@contextlib.contextmanager
def writing(path: pathlib.Path, architecture: str) -> Iterator[gguf.GGUFWriter]:
    """The file gets its name only once it is whole, since a later run may reuse it."""
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, architecture)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def add_sizes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict[str, Any]) -> None:
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)


def add_weights(writer: gguf.GGUFWriter, file: pathlib.Path, config: dict[str, Any]) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, tensor in sorted(safetensors.deserialize(file.read_bytes())):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} in {file} is {tensor['dtype']}, not BF16")
        # NumPy has no bf16, which is the upper half of an f32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # The checkpoint rotates row i of a head with row i + half; GGUF's llama, neighbours.
            rows = np.arange(len(values)).reshape(-1, 2, half_head)
            values = values[rows.transpose(0, 2, 1).ravel()]
        # llama.cpp takes the norms' vectors only as f32.
        stored = values.astype(np.float16) if values.ndim == 2 else values
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", stored)


def convert_smollm2(folder: pathlib.Path, path: pathlib.Path) -> None:
    """Writes the model in `folder` with f16 matrices."""
    config = json.loads((folder / "config.json").read_bytes())
    with writing(path, "llama") as writer:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        add_sizes(writer, config)
        add_vocabulary(writer, json.loads((folder / "tokenizer.json").read_bytes()))
        writer.add_bos_token_id(config["bos_token_id"])
        writer.add_eos_token_id(config["eos_token_id"])
        add_weights(writer, folder / "model.safetensors", config)


def write_random(tokenizer: pathlib.Path, path: pathlib.Path, blocks: str, layers: int) -> None:
    """Layers as wide as SmolLM2-1.7B's, with random bits in the block format `blocks`."""
    (width, inner), kind = (2048, 8192), gguf.GGMLQuantizationType[blocks]
    vocabulary, rng = json.loads(tokenizer.read_bytes()), np.random.default_rng(0)
    tokens = len(vocabulary["model"]["vocab"])
    config = {"num_hidden_layers": layers, "max_position_embeddings": 512, "vocab_size": tokens}
    config |= {"hidden_size": width, "intermediate_size": inner, "rope_theta": 10_000}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 32}
    layer = {f"attn_{it}": (width, width) for it in ("q", "k", "v", "output")}
    layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    matrices = {f"blk.{at}.{name}": it for at in range(layers) for name, it in layer.items()}
    norms = [f"blk.{at}.{name}" for at in range(layers) for name in ("attn", "ffn")]
    with writing(path, "llama") as writer:
        add_sizes(writer, {**config, "rms_norm_eps": 1e-5})
        add_vocabulary(writer, vocabulary)
        for name, shape in {"token_embd": (tokens, width), **matrices}.items():
            bits = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)
            # Any two such bytes are a small f16.
            writer.add_tensor(f"{name}.weight", bits & 7 | 8, raw_dtype=kind)
        for name in [*norms, "output"]:
            writer.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
