"""GGUF and ComfyUI's quantised layers, beside twins that `gguf` and comfy-kitchen have decoded."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import gguf
import pytest
import torch
from axes import UNPADDED
from on_mock import assert_trains_as, needs_mock, on_mock
from quantised import COMFY_FORMATS, GGML, GGUF_TYPES, SMALL_BLOCKS, write_described, write_gguf
from ranks import on
from safetensors.torch import load_file, save_file
from support import Project, column, read_tensors, relative_error
from tekken import assert_tokenizes_as, tekken_of
from transformers.integrations.mistral.tokenizer import MistralConverter
from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

from tools.programs import read_metrics
from tools.standin import sizes
from tools.standin.releases import write_standin

SHORT = {
    "train.steps": 2,
    "model.max_tokens": 48,
    "optimizer.name": "sgd",
    "optimizer.lr": 0.1,
    "train.global_batch": 2,
}
WRITERS = {
    "gguf": lambda file, tensors: write_gguf(file, tensors, GGUF_TYPES[:11]),
    "described": lambda file, tensors: write_described(file, tensors, COMFY_FORMATS),
}


@dataclass
class Pair:
    file: Path
    twin: Path
    settings: dict
    expected: list


@pytest.fixture(scope="module")
def original(standin, tmp_path_factory):
    """FLUX.1's denoiser in its original layout, and the settings for its other parts."""
    file, parts = Project(tmp_path_factory.mktemp("original"), standin("flux1-dev", "SINGLE_FILE")).single_file()
    return read_tensors(file), SHORT | parts


@pytest.fixture(scope="module", params=WRITERS)
def pair(request, original, tmp_path_factory):
    (tensors, settings), project = original, Project(tmp_path_factory.mktemp("pair"))
    file, twin = project.folder / f"model.{request.param}", project.folder / "twin.safetensors"
    save_file(WRITERS[request.param](file, tensors), twin)
    settings = settings | {"cache.dir": project.folder / "cache"}
    return Pair(file, twin, settings | {"model.path": file}, project.train(settings | {"model.path": twin}))


def assert_decodes_as(project, settings, expected, prefix=""):
    decoded = load_file(project.probe("single-file", settings))
    assert max(relative_error(decoded[prefix + name], tensor) for name, tensor in expected.items()) < 1e-6


def test_every_tensor_is_decoded_as_by_its_package(project, pair):
    assert_decodes_as(project, pair.settings, load_file(pair.twin))
    formats = project.plan(pair.settings)["quantised_parts"]["transformer"]["stored_as"]
    comfy = {"fp8", "fp8 (e5m2)", "NVFP4", "int8", "rotated int8"}
    assert set(formats) == ({kind.name for kind in GGUF_TYPES[:10]} if pair.file.suffix == ".gguf" else comfy)


@pytest.mark.covering
@pytest.mark.parametrize(
    "more",
    [{}, {"memory.stream": "all", "memory.recompute": "all"}, {"memory.stream": 2, "memory.pin": True}, on(2, "fsdp")],
    ids=["resident", "from the file", "pinned", "sharded"],
)
def test_it_trains_as_its_twin(project, pair, more, monkeypatch):
    monkeypatch.setenv("GESSO_STRICT_POOL", "1")
    assert_trains_as(project.train(pair.settings | more), pair.expected)


@pytest.mark.covering
@needs_mock
@pytest.mark.parametrize(
    "more", [{"compile.name": "cuda-graph", "train.steps": 4}, {"memory.stream": "all", "memory.pin": False}]
)
def test_it_is_widened_on_the_gpu(project, pair, more):
    result = on_mock(project, pair.settings | more | {"cache.dir": "cache"})
    assert_trains_as(result.metrics[:1], pair.expected[:1])
    assert ("graph" in result.taken) == ("compile.name" in more)


@pytest.mark.covering
@pytest.mark.parametrize("more", [{"memory.quantize": "nf4"}, {"adapter.name": "none"}, {"train.precision": "bf16"}])
def test_it_is_converted_as_its_twin_is(project, pair, more):
    twin = project.train(pair.settings | more | {"model.path": pair.twin, "output.dir": "twin"})
    # In bf16, a rotated or NVFP4 weight is rounded twice.
    rounds_twice = "train.precision" in more and pair.file.suffix != ".gguf"
    assert_trains_as(project.train(pair.settings | more), twin, within=2**-7 if rounds_twice else 1e-4)


@pytest.mark.parametrize(
    ("kind", "setting"), [(GGML.Q4_K, "nf4"), (GGML.Q6_K, "int8"), ("nvfp4", "int8"), ("int8_rows", "int8")]
)
def test_it_takes_no_more_memory_than_quantising_would(project, original, kind, setting):
    tensors, settings = original
    file, plain = project.folder / "small", project.folder / "plain.safetensors"
    if isinstance(kind, str):
        write_described(file, {name: tensor for name, tensor in tensors.items() if "_blocks." in name}, [kind])
        save_file(tensors | read_tensors(file), file)
    else:
        write_gguf(file, tensors, [kind])
    save_file(tensors, plain)
    ours = settings | {"model.path": file}
    theirs = settings | {"model.path": plain, "memory.quantize": setting, "output.dir": "plain"}
    phases = [project.plan(one)["phases"]["update"] for one in (ours, theirs)]
    assert phases[0]["device"]["weights"] <= phases[1]["device"]["weights"]
    printed = project.gesso("train", settings=ours).stderr
    assert "transformer is stored as" in printed
    assert "its blocks stay so in memory" in printed
    peak = max(column(read_metrics(project.run), "peak_bytes"))
    assert peak == pytest.approx(phases[0]["device"]["total"], rel=0.02)
    assert not list(project.folder.glob("cache/**/*-*.safetensors"))


def test_a_gguf_of_sdxl_with_reshaped_tensors_and_a_prefix(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base", "SINGLE_FILE"))
    twin, _ = project.single_file()
    tensors = read_tensors(twin)
    unet = {name: tensor for name, tensor in tensors.items() if name.startswith("model.diffusion_model.")}
    decoded = write_gguf(tmp_path / "unet.gguf", unet, [GGML.Q4_K, GGML.Q8_0, GGML.Q5_1], "sdxl")
    save_file(tensors | decoded, twin)
    shared = {"train.steps": 1, "model.tokenizers": project.model}
    parts = {"model.path": "unet.gguf", "model.vae": twin, "model.clip_l": twin, "model.clip_g": twin}
    assert_trains_as(project.train(shared | parts), project.train(shared | {"model.path": twin, "output.dir": "twin"}))


@pytest.mark.parametrize("release", ["sd3-medium", "flux2-klein-base-4b", *UNPADDED])
def test_a_gguf_of_the_other_families_without_leading_sides_of_one(standin, tmp_path, release):
    project = Project(tmp_path, standin(release, "SINGLE_FILE"))
    twin, parts = project.single_file()
    tensors = read_tensors(twin)
    denoiser = {name: tensor for name, tensor in tensors.items() if not name.startswith("first_stage_model.")}
    squeezed = {name: tensor.squeeze(0) for name, tensor in denoiser.items()}
    decoded = write_gguf(tmp_path / "model.gguf", squeezed, [GGML.Q8_0, GGML.Q4_K, GGML.Q5_1])
    save_file(tensors | {name: decoded[name].view_as(tensor) for name, tensor in denoiser.items()}, twin)
    shared = SHORT | parts | {"model.vae": project.model / "vae"}
    expected = project.train(shared | {"model.path": twin, "output.dir": "twin"})
    assert_trains_as(project.train(shared | {"model.path": "model.gguf"}), expected)


@pytest.mark.parametrize("release", UNPADDED)
def test_comfyuis_quantised_denoiser_and_encoder_of_the_qwen_families(standin, tmp_path, release):
    """Its encoders' files have the prefix "model.", whatever the folder has."""
    project = Project(tmp_path, standin(release, "SINGLE_FILE"))
    denoiser, parts = project.single_file()
    encoder = read_tensors(project.model / "text_encoder/model.safetensors")
    encoder = {"model." + re.sub(r"^(model\.|language_model\.)+", "", name): encoder[name] for name in encoder}
    settings, twin = SHORT | parts, {"output.dir": "twin"}
    for key, tensors in (("model.path", read_tensors(denoiser)), ("model.llm", encoder)):
        settings[key], twin[key] = tmp_path / f"{key}.safetensors", tmp_path / f"{key}-twin.safetensors"
        matrices = {name: tensors.pop(name) for name in list(tensors) if re.search(r"\.\d+\..*weight$", name)}
        decoded = write_described(settings[key], matrices, ["float8_e4m3fn", "convrot"])
        save_file(tensors | read_tensors(settings[key]), settings[key])
        save_file(tensors | decoded, twin[key])
    assert_trains_as(project.train(settings), project.train(settings | twin))


ENCODERS = sizes.changed(
    sizes.SINGLE_FILE, t5={"d_model": 64, "d_ff": 96}, llm={"hidden_size": 32, "intermediate_size": 64}
)


def llama_cpp_names(tensors, architecture):
    """Each with the name that it replaces."""
    names = gguf.get_tensor_name_map(architecture, 40)
    renamed = {
        names.get_name(re.sub(r"^(model\.|language_model\.)+", "model.", name), [".weight", ".bias"]): name
        for name in tensors
        if "visual" not in name
    }
    return {new: old for new, old in renamed.items() if new}


def assert_encodes_as(project, settings, twin):
    dumps = [read_tensors(project.probe("batches", SHORT | settings | more)) for more in ({}, twin)]
    hidden = [name for name in dumps[0] if name.startswith("pictures") and name.endswith(".hidden")]
    assert max(relative_error(dumps[0][name], dumps[1][name]) for name in hidden) < 1e-4


@pytest.mark.parametrize(
    ("release", "option", "folder", "architecture"),
    [
        ("flux1-dev", "t5", "text_encoder_2", gguf.MODEL_ARCH.T5ENCODER),
        ("flux2-klein-base-4b", "llm", "text_encoder", gguf.MODEL_ARCH.QWEN3),
        ("flux2-dev", "llm", "text_encoder", gguf.MODEL_ARCH.LLAMA),
        ("krea2-raw", "llm", "text_encoder", gguf.MODEL_ARCH.QWEN3VL),
        ("qwen-image", "llm", "text_encoder", gguf.MODEL_ARCH.QWEN2VL),
    ],
)
def test_encoders_as_llama_cpp_converts_them(tmp_path, release, option, folder, architecture):
    project = Project(tmp_path, write_standin(tmp_path / "model", release, ENCODERS))
    tensors = read_tensors(project.model / folder / "model.safetensors")
    renamed = llama_cpp_names(tensors, architecture)
    heads = {"attn_q": 4, "attn_k": 2} if architecture == gguf.MODEL_ARCH.LLAMA else {}
    counts = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2} if heads else {}
    file, kinds = tmp_path / "encoder.gguf", [*SMALL_BLOCKS, GGML.F16, GGML.BF16]
    stored = {new: tensors[old] for new, old in renamed.items()}
    for name, values in write_gguf(file, stored, kinds, gguf.MODEL_ARCH_NAMES[architecture], **counts).items():
        count = heads.get(name.split(".")[-2])
        restored = LlamaTensorProcessor()._reverse_permute_weights(values.numpy(), count, count) if count else values
        tensors[renamed[name]] = torch.as_tensor(restored).contiguous()
    twin = shutil.copytree(project.model / folder, tmp_path / "twin")
    save_file(tensors, twin / "model.safetensors")

    denoiser, parts = project.single_file()
    settings = parts | {"model.path": denoiser, f"model.{option}": file, "memory.stream_encoders": bool(heads)}
    assert_encodes_as(project, settings, {f"model.{option}": twin})


def test_a_gguf_of_mistral_brings_its_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project = Project(tmp_path, write_standin(tmp_path / "model", "flux2-dev", ENCODERS))
    (tmp_path / "tekken.json").write_text(json.dumps(tekken_of(project.model)))
    theirs = MistralConverter(str(tmp_path / "tekken.json")).converted()
    special, kinds = theirs.get_added_tokens_decoder(), gguf.TokenType
    vocabulary = {
        theirs.id_to_token(number): kinds.CONTROL if number in special else kinds.NORMAL
        for number in range(theirs.get_vocab_size())
    }
    tensors = read_tensors(project.model / "text_encoder/model.safetensors")
    renamed = llama_cpp_names(tensors, gguf.MODEL_ARCH.LLAMA)
    counts = {"mistral3.attention.head_count": 4, "mistral3.attention.head_count_kv": 2}
    stored = {new: tensors[old] for new, old in renamed.items()}
    write_gguf(tmp_path / "encoder.gguf", stored, [GGML.Q8_0], "mistral3", vocabulary, **counts)
    denoiser, parts = project.single_file()
    settings = parts | {"model.path": denoiser, "model.llm": tmp_path / "encoder.gguf", "model.max_tokens": 200}
    assert_tokenizes_as(project, {key: settings[key] for key in settings if key != "model.tokenizers"}, theirs)


@pytest.mark.parametrize("inferred", [True, False])
def test_an_encoder_with_mixed_layers_that_its_header_describes(standin, tmp_path, inferred):
    """Without a config, sizes come from the halved columns. With one, they may be less than NVFP4's padded ones."""
    release = "flux2-klein-base-4b"
    project = Project(tmp_path, write_standin(tmp_path / "model", release, ENCODERS) if inferred else standin(release))
    tensors = read_tensors(project.model / "text_encoder/model.safetensors")
    kinds = ["int8_rows", "nvfp4", "float8_e4m3fn", "nvfp4"]
    save_file(write_described(tmp_path / "mixed", tensors, kinds, in_header=True), tmp_path / "twin")
    denoiser, parts = project.single_file()
    settings = (parts | {"model.path": denoiser} if inferred else {}) | {"model.llm": tmp_path / "mixed"}
    assert_encodes_as(project, settings, {"model.llm": tmp_path / "twin"})


def described(description, **tensors):
    text = description if isinstance(description, str) else json.dumps(description)
    own = {"weight": torch.zeros(16, 16, dtype=torch.float8_e4m3fn), "weight_scale": torch.ones(())} | tensors
    own["comfy_quant"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    return {f"a.{name}": tensor for name, tensor in own.items()}


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (described({"format": "mxfp8"}), "quantised as mxfp8"),
        (described({"format": "convrot_w4a4"}), "quantised as convrot_w4a4"),
        (described({"format": "float8_e4m3fn", "convrot": True}), "float8_e4m3fn with convrot"),
        (described({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 8}), "groups of 8"),
        (described({"format": "int8_tensorwise"}), "do not suit"),
        (described({"format": "nvfp4"}, weight=torch.zeros(16, 8, dtype=torch.uint8)), "do not suit"),
        (described("{"), "does not parse"),
        ({"a.weight": torch.zeros(2, 2, dtype=torch.uint8), "a.weight_scale_2": torch.ones(())}, "NVFP4 without"),
        ({"a.qweight": torch.zeros(2, 2, dtype=torch.int8)}, "SVDQuant"),
    ],
)
def test_an_unknown_or_damaged_format_is_refused_by_name(project, tensors, words):
    save_file(tensors, project.folder / "model.safetensors")
    project.refuses("model.safetensors", words, settings={"model.path": "model.safetensors"}, words=["plan"])


def test_a_gguf_that_is_cut_or_of_another_type_is_refused(project):
    file = project.folder / "models/a.gguf"
    file.parent.mkdir()
    write_gguf(file, {"a.weight": torch.randn(4, 256)}, [GGML.MXFP4])
    project.refuses("a.weight as MXFP4", settings={"model.path": "models/a.gguf"}, words=["plan"])
    write_gguf(file, {"a.weight": torch.randn(16, 256)}, [GGML.Q8_0])
    whole = file.read_bytes()
    for kept in (6, 60, len(whole) - 1):
        file.write_bytes(whole[:kept])
        project.refuses(file, "truncated", settings={"model.path": file}, words=["plan"])
