"""LoRA adapters, and checkpoints in the layouts of AWQ, GPTQ, compressed-tensors, FP8 and MXFP4."""

import json
import pathlib
import shutil
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import peft
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from making import DECODER, PROMPT, TEXTS, byte_pairs, case, save, save_tokenizer, write
from reference import F32, generate, run
from safetensors.torch import load_file, save_file
from tiny_decoders import OSS
from tiny_gguf import finish
from torch import Tensor

Settings = dict[str, Any]
# A matrix's tensors by the ends of their names, and its values as they then are.
Quantized = tuple[dict[str, Tensor], Tensor]
FLAGS = "--lengths 8 --context 96"


def adapted(name: str, model: torch.nn.Module, base: str, **options: object) -> Any:  # noqa: ANN401
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=3, **options))
    for value in tuned.parameters():
        if value.requires_grad:
            value.add_(torch.randn_like(value) * 0.1)
    tuned.save_pretrained(name)
    pathlib.Path(name, "README.md").unlink()
    config = json.loads(pathlib.Path(name, "adapter_config.json").read_text())
    write(name, {"adapter_config": config | {"base_model_name_or_path": f"../{base}"}})
    return tuned.eval()


def adapters() -> None:
    patterns = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"layers.1.*.up_proj": 7}}
    variants: list[tuple[str, str, Settings]] = [
        ("lora", "yarn", {"target_modules": "all-linear", "use_rslora": True} | patterns),
        ("lora_dora", "gpt2", {"target_modules": ["c_attn", "c_fc", "wte"], "use_dora": True}),
        ("lora_saved", "smollm3", {"modules_to_save": ["embed_tokens", "model.norm"]}),
        ("lora_biased", "glm4_moe", {"lora_bias": True, "bias": "all"}),
    ]
    for name, base, options in variants:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, **F32)
        options = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options
        tuned = adapted(name, model, base, **options)
        case(name, generate(base, PROMPT, model=tuned), flags=f"{FLAGS} --dtype f32")

    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained("bert_tokens", num_labels=4, **F32)
    options = {"task_type": "SEQ_CLS", "modules_to_save": ["pooler"]}
    tuned = adapted("lora_head", model, "bert_tokens", **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert_tokens")
    best = tuned(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0].max(0)
    expected = [{"labels": [{"index": best[1].item(), "logit": best[0].item()}]}]
    flags = "--lengths 40 --batches 1 --dtype f32"
    case("lora_head", run("classify", ["--top-k", "1", TEXTS[0]], expected), flags=flags)


def integers(weight: Tensor, bits: int, group: int, shuffled: bool = False) -> list[Tensor]:
    """The codes, the scales, the zero points, each column's group, and the values."""
    columns = weight.shape[1]
    groups = (torch.randperm(columns) if shuffled else torch.arange(columns)) // group
    shape = (len(weight), columns // group)
    scales = (weight.abs().max() * (1 + torch.rand(shape)) / 2**bits).half()
    zeros = torch.randint(-2, 3, shape) + 2 ** (bits - 1)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return [
        codes,
        scales,
        zeros,
        groups.int(),
        (codes - zeros[:, groups]) * scales[:, groups].float(),
    ]


def words(codes: Tensor, bits: int, order: list[int] | None = None) -> Tensor:
    runs = codes.unflatten(1, (-1, 32 // bits))
    shifted = (runs if order is None else runs[..., order]) << torch.arange(0, 32, bits)
    return shifted.sum(-1).int()


def awq(weight: Tensor) -> Quantized:
    codes, scales, zeros, _, values = integers(weight, 4, weight.shape[1])
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    parts = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
    return parts | {"scales": scales.T}, values


def gptq(bits: int, shuffled: bool, offset: int) -> Callable[[Tensor], Quantized]:
    def quantize(weight: Tensor) -> Quantized:
        codes, scales, zeros, groups, values = integers(weight, bits, 32, shuffled)
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - offset, bits)}
        return parts | {"scales": scales.T, "g_idx": groups}, values

    return quantize


def compressed(weight: Tensor) -> Quantized:
    codes, scales, zeros, groups, values = integers(weight, 4, 32, True)
    parts = {"weight_packed": pack_to_int32((codes - 8).char(), 4), "weight_scale": scales}
    parts |= {"weight_zero_point": pack_to_int32((zeros - 8).char(), 4, packed_dim=0)}
    return parts | {"weight_g_idx": groups, "weight_shape": torch.tensor(weight.shape)}, values


def by_rows(weight: Tensor) -> Quantized:
    scales = (weight.abs().amax(1, keepdim=True) / 120).bfloat16()
    codes = (weight / scales).round().char()
    return {"weight": codes, "weight_scale": scales}, codes * scales.float()


def by_blocks(weight: Tensor) -> Quantized:
    scales = (1 + torch.rand(-(-len(weight) // 24), weight.shape[1] // 32)) / 100
    each = scales.repeat_interleave(24, 0)[: len(weight)].repeat_interleave(32, 1)
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def by_tensor(weight: Tensor) -> Quantized:
    scale = weight.abs().max() / 400
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": scale * 2}, codes.float() * scale


def in_mxfp4(weight: Tensor) -> Quantized:
    """Random blocks, in the place of a stack that has a column for each output."""
    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(122, 125, blocks.shape[:-1], dtype=torch.uint8)
    dequantize = transformers.integrations.mxfp4.convert_moe_packed_tensors
    return {"_blocks": blocks, "_scales": scales}, dequantize(blocks, scales, dtype=torch.float32)


def checkpoint(
    name: str, settings: Settings, config: Settings, quantize: Callable[[Tensor], Quantized]
) -> None:
    """What is expected comes from a checkpoint of the dequantized weights."""
    save(
        name,
        "AutoModelForCausalLM",
        DECODER | {"hidden_size": 32, "num_hidden_layers": 1} | settings,
    )
    save_tokenizer(name, byte_pairs(["<s>", "</s>"]))
    shutil.copytree(name, "scratch")
    stored, plain = {}, {}
    for key, value in load_file(f"{name}/model.safetensors").items():
        if key.endswith("_proj" if quantize is in_mxfp4 else "_proj.weight"):
            parts, plain[key] = quantize(value.float())
            stored |= {
                key.removesuffix("weight") + end: it.contiguous() for end, it in parts.items()
            }
        else:
            stored[key] = plain[key] = value
    save_file(
        {key: it.float().contiguous() for key, it in plain.items()}, "scratch/model.safetensors"
    )
    save_file(stored, f"{name}/model.safetensors")
    own = json.loads(pathlib.Path(name, "config.json").read_text())
    write(name, {"config": own | {"quantization_config": config}})
    case(name, generate("scratch", PROMPT, 4), flags=FLAGS)
    shutil.rmtree("scratch")


def quantized() -> None:
    def scheme(form: str, **weights: object) -> Settings:
        groups = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
        return {"quant_method": "compressed-tensors", "format": form} | groups

    llama = {"model_type": "llama", "intermediate_size": 128}
    phi3 = {"model_type": "phi3", "intermediate_size": 64, "hidden_size": 64}
    sparse = {"model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2}
    sparse |= {"moe_intermediate_size": 64}
    reordered = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    wide = {"quant_method": "gptq", "bits": 8, "group_size": 32, "checkpoint_format": "gptq_v2"}
    blocks = {"quant_method": "fp8", "weight_block_size": [24, 32]}
    packed = scheme("pack-quantized", num_bits=4, group_size=32, actorder="group")
    checkpoint("quantized_awq", llama, {"quant_method": "awq", "version": "gemm"}, awq)
    checkpoint("quantized_gptq", phi3, reordered, gptq(4, True, 1))
    checkpoint("quantized_gptq_experts", sparse, reordered, gptq(4, True, 1))
    checkpoint("quantized_gptq_8", llama, wide, gptq(8, False, 0))
    checkpoint("quantized_packed", llama, packed, compressed)
    checkpoint("quantized_int8", llama, scheme("int-quantized", num_bits=8), by_rows)
    checkpoint("quantized_fp8", sparse, blocks, by_blocks)
    checkpoint("quantized_fp8_static", llama, scheme("float-quantized", type="float"), by_tensor)
    oss = OSS | {"intermediate_size": 64}
    checkpoint("quantized_mxfp4", oss, {"quant_method": "mxfp4"}, in_mxfp4)


def blocks() -> None:
    """Random bytes in each of GGML's formats that stay packed, and their values."""
    names = "q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs mxfp4".split()
    out, random, values = gguf.GGUFWriter("blocks.gguf", "none"), np.random.default_rng(0), {}
    for name in names:
        kind = gguf.GGMLQuantizationType[name.upper()]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        while name not in values or not np.abs(values[name]).max() < 1e6:
            data = random.integers(256, size=(1, size), dtype=np.uint8)
            values[name] = gguf.quants.dequantize(data, kind).reshape(1, length)
        out.add_tensor(name, data, raw_dtype=kind)
    finish(out)
    np.savez("blocks.npz", **values)


GROUPS = [adapters, quantized, blocks]
