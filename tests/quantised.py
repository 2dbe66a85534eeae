"""Writes quantised files with the packages that define them. Each writer returns what that package decodes."""

import json

import gguf
import numpy as np
import torch
from comfy_kitchen.backends.eager import quantization as kitchen
from safetensors.torch import save_file

GGML = gguf.GGMLQuantizationType
SMALL_BLOCKS = [GGML.Q8_0, GGML.Q4_0, GGML.Q4_1, GGML.Q5_0, GGML.Q5_1]
# The package cannot quantise to these, so their blocks are random but for their fp16 scales, which are at these bytes.
K_SCALES = {GGML.Q2_K: [80, 82], GGML.Q3_K: [108], GGML.Q4_K: [0, 2], GGML.Q5_K: [0, 2], GGML.Q6_K: [208]}
GGUF_TYPES = [*SMALL_BLOCKS, *K_SCALES, GGML.F16, GGML.BF16]
COMFY_FORMATS = ["float8_e4m3fn", "float8_e5m2", "nvfp4", "int8", "int8_rows", "convrot", "convrot_16", "nvfp4_awq"]


def random_blocks(values, kind):
    random = np.random.default_rng(values.size)
    blocks = random.integers(0, 256, (values.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    scales = [blocks[:, start : start + 2].view(np.float16) for start in K_SCALES[kind]]
    for scale, size in zip(scales, (1, {GGML.Q2_K: 1.5, GGML.Q4_K: 7.5}.get(kind, 15.5)), strict=False):
        scale[:] = size * random.uniform(0.8, 1.2, scale.shape)
    factor = values.std() / gguf.quants.dequantize(blocks, kind).std()
    for scale in scales:
        scale[:] = scale.astype(np.float32) * factor
    return blocks.reshape(len(values), -1)


def write_gguf(file, tensors, kinds, architecture="pig", vocabulary=None, **integers):
    """Matrices take the kinds in turn. One whose rows are no whole blocks is reshaped, as ComfyUI-GGUF does.

    A vocabulary is Mistral's: each token with its type.
    """
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_token_list(list(vocabulary or "ab"))
    if vocabulary:
        writer.add_tokenizer_pre("tekken")
        writer.add_token_types(list(vocabulary.values()))
    for key, value in integers.items():
        writer.add_uint32(key, value)
    for index, (name, tensor) in enumerate(tensors.items()):
        values, kind = tensor.float().numpy(), kinds[index % len(kinds)]
        block = gguf.GGML_QUANT_SIZES[kind][0]
        if values.ndim < 2 or values.size % block != 0:
            kind = GGML.F32
        elif values.shape[-1] % block != 0 or values.ndim > 2:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(values.shape))
            values = values.reshape(-1, block)
        data = random_blocks(values, kind) if kind in K_SCALES else gguf.quants.quantize(values, kind)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    decoded = {one.name: gguf.quants.dequantize(one.data, one.tensor_type) for one in gguf.GGUFReader(file).tensors}
    return {name: torch.tensor(values).view(tensors[name].shape) for name, values in decoded.items()}


def comfy_layer(weight, kind):
    """Its tensors, its description, and its values."""
    if kind.startswith("float8"):
        scale = weight.abs().max() / 448
        codes = kitchen.quantize_per_tensor_fp8(weight, scale, getattr(torch, kind))
        values = kitchen.dequantize_per_tensor_fp8(codes, scale, torch.float32)
        return {"weight": codes, "weight_scale": scale, "input_scale": scale + 1}, {"format": kind}, values
    if kind.startswith("nvfp4"):
        scale = weight.abs().max() / 448 / 6
        codes, blocks = kitchen.quantize_nvfp4(weight, scale, pad_16x=True)
        values = kitchen.dequantize_nvfp4(codes, scale, blocks, torch.float32)
        tensors = {"weight": codes, "weight_scale": blocks, "weight_scale_2": scale}
        if kind == "nvfp4_awq":
            tensors |= {"weight_scale": blocks.view(torch.uint8), "pre_quant_scale": torch.rand(values.shape[1]) + 0.5}
        values = values * tensors.get("pre_quant_scale", 1)
        return (
            tensors,
            {"format": "nvfp4", "full_precision_matrix_mult": True},
            values[: len(weight), : weight.shape[1]],
        )
    group = {"convrot": 256, "convrot_16": 16}.get(kind)
    if group and weight.shape[1] % group == 0:
        codes, scale = kitchen.quantize_int8_convrot_weight(weight, group)
        rotation = {"convrot": True} if group == 256 else {"params": {"convrot": True, "convrot_groupsize": group}}
        values = kitchen.dequantize_int8_convrot_weight(codes, scale, group)
    else:
        codes, scale = (kitchen.quantize_int8_tensorwise if kind == "int8" else kitchen.quantize_int8_rowwise)(weight)
        rotation, values = {}, kitchen.dequantize_int8_simple(codes, scale)
    return {"weight": codes, "weight_scale": scale}, {"format": "int8_tensorwise"} | rotation, values


def write_described(file, tensors, kinds, *, in_header=False):
    torch.manual_seed(0)
    stored, decoded, layers = dict(tensors), dict(tensors), {}
    for index, name in enumerate(name for name, tensor in tensors.items() if tensor.dim() == 2):
        layer = name.removesuffix(".weight")
        own, layers[layer], decoded[name] = comfy_layer(tensors[name], kinds[index % len(kinds)])
        if not in_header:
            own["comfy_quant"] = torch.tensor(list(json.dumps(layers[layer]).encode()), dtype=torch.uint8)
        stored |= {f"{layer}.{suffix}": tensor.contiguous() for suffix, tensor in own.items()}
    header = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
    save_file(stored, file, header if in_header else None)
    return {name: tensor.contiguous() for name, tensor in decoded.items()}
