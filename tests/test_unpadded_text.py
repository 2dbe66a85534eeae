"""The families whose captions keep their own lengths: what they compute, cache and plan for."""

import shutil

import pytest
from axes import UNPADDED
from on_mock import assert_trains_as, needs_mock, on_mock
from parity import TOKENS, UPDATE, check_encoders, check_update
from PIL import Image
from safetensors.torch import load_file, save_file
from support import Project, column, read_tensors
from transformers import AutoTokenizer

from tools.reference.dumps import read_updates
from tools.standin.vocabularies import QWEN_TEMPLATE

WORDS = "a cup of coffee with a spoon on a wooden table "
# Empty, short, longer than Z-Image's first 32 rows, and cut.
CAPTIONS = {"0.png": "", "1.png": "a cat!", "2.png": 3 * WORDS + "at dusk", "3.png": 8 * WORDS + "at dusk"}


def with_captions(folder, model, captions):
    """All images are in one bucket, of 7 by 5 patches."""
    project = Project(folder, model)
    photograph = Image.open(project.photos / "coffee.png").copy()
    shutil.rmtree(project.photos)
    for index, (name, caption) in enumerate(captions.items()):
        project.add_picture(name, photograph.rotate(90 * index).resize((112, 80)), caption.encode())
    return project


@pytest.mark.covering(adapter=["none"], strategy=["fused"])
@pytest.mark.covering(release=["z-image"])
@pytest.mark.parametrize("release", [*UNPADDED, "sd1.5"])
@pytest.mark.parametrize("strategy", ["eager", "fused"])
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_a_batch_of_unequal_captions_at_odd_sizes(standin, tmp_path, release, strategy, adapter):
    settings = UPDATE | {
        "train.batch_size": 4,
        "train.global_batch": 4,
        "adapter.name": adapter,
        "compile.name": strategy,
    }
    dump = with_captions(tmp_path, standin(release), CAPTIONS).probe("gradients", settings)
    [[batch]] = read_updates(dump)
    assert batch["latents"].shape[::2] == (4, 10)
    assert batch["latents"].shape[3] == 14
    assert ("text_encoder.mask" in batch) == (release not in ("anima", "sd1.5"))
    check_encoders(standin(release), dump, captions=CAPTIONS)
    check_update(standin(release), dump, settings, captions=list(CAPTIONS.values()))


# "a cat!" is three tokens. The templates leave eight more and five more, and T5 adds its end.
@pytest.mark.parametrize(
    ("release", "cached", "trained"),
    [("z-image", 11, 32), ("krea2-raw", 8, 8), ("anima", 4, 512), ("qwen-image", 8, 8)],
)
def test_only_real_tokens_are_cached_and_one_caption_needs_no_mask(standin, tmp_path, release, cached, trained):
    project = with_captions(tmp_path, standin(release), {"0.png": "a cat!"})
    [[batch]] = read_updates(project.probe("batches", {"train.steps": 1}))
    assert "text_encoder.mask" not in batch
    assert batch["text_encoder.hidden"].shape[1] == trained
    entries = [load_file(file) for file in tmp_path.glob("cache/**/*.safetensors")]
    assert [entry["text_encoder.hidden"].shape[1] for entry in entries if "mean" not in entry] == [cached]


def test_the_plan_is_for_the_longest_caption_and_without_a_tokenizer_for_the_limit(standin, tmp_path):
    project = with_captions(tmp_path, standin("krea2-raw"), dict(list(CAPTIONS.items())[:3]))
    settings = {"data.0.resolution": 96, "train.steps": 3, "train.device": "cpu"}
    planned = project.plan(settings)
    peak = max(column(project.train(settings), "peak_bytes"))
    assert peak == pytest.approx(planned["phases"]["update"]["device"]["total"], rel=0.02)
    shutil.rmtree(project.own_model() / "tokenizer")
    assert project.plan(settings | {"output.dir": "other"})["flops"] > 5 * planned["flops"]


@needs_mock
@pytest.mark.covering(release=["z-image", "anima"])
@pytest.mark.parametrize("release", UNPADDED)
def test_graphs_replay_masks_and_swapped_encoders_take_unequal_texts_at_once(standin, tmp_path, release):
    project = with_captions(tmp_path, standin(release), CAPTIONS)
    settings = {"model.max_tokens": TOKENS, "train.batch_size": 2, "train.steps": 8, "memory.stream_encoders": True}
    expected = project.train(settings | {"train.device": "cpu", "output.dir": "cpu"})
    result = on_mock(project, settings | {"compile.name": "cuda-graph"})
    assert_trains_as(result.metrics, expected)
    assert result.record["replays"] > result.record["captures"] > 0


@needs_mock
def test_at_most_16_lengths_are_captured(standin, tmp_path):
    project = with_captions(tmp_path, standin("qwen-image"), {f"{n}.png": "a" + n * " cat" for n in range(19)})
    settings = {"train.steps": 20}
    result = on_mock(project, settings | {"compile.name": "cuda-graph"})
    assert result.record["captures"] == 16
    assert_trains_as(result.metrics, project.train(settings | {"train.device": "cpu", "output.dir": "cpu"}))


def test_z_image_in_fp16_survives_branches_that_exceed_its_range(standin, tmp_path):
    """The norm after each branch undoes its scale, so the loss is that of the model as it was."""
    project = Project(tmp_path, standin("z-image"))
    expected = project.train({"train.steps": 1, "output.dir": "plain"})
    file = project.own_model() / "transformer/diffusion_pytorch_model.safetensors"
    tensors = read_tensors(file)
    save_file(
        tensors | {name: 1000 * tensors[name] for name in tensors if name.endswith(("w2.weight", "w3.weight"))}, file
    )
    [step] = project.train({"train.steps": 1, "train.precision": "fp16"})
    assert step["loss"] == pytest.approx(expected[0]["loss"], rel=0.01)


def test_a_tokenizer_without_qwens_template_is_refused(standin, tmp_path):
    project = Project(tmp_path, standin("qwen-image"))
    tokenizer = AutoTokenizer.from_pretrained(project.model / "tokenizer")
    tokenizer.add_tokens([QWEN_TEMPLATE.splitlines()[1]])
    tokenizer.save_pretrained(project.own_model() / "tokenizer")
    project.refuses("too few tokens", "model.tokenizers")
