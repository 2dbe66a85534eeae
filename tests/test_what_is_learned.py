"""The plan and the exports say what is learned, and a model is trained to predict what it predicts."""

import json
import re
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import Project, column, read_tensors

ONE_STEP = {"train.steps": 1, "data.0.resolution": 32}


def metadata(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def test_the_plan_says_what_will_be_learned(project):
    (project.photos / "rocket.txt").unlink()
    settings = {
        "adapter.rank": 4,
        "adapter.text_encoders": True,
        "optimizer.lr": 2e-4,
        "optimizer.text_encoder_lr": 5e-5,
        "data.0.trigger": "qlv",
        "data.0.captions.missing": "empty",
        "data.0.captions.shuffle": True,
    }
    printed = project.gesso("plan", settings=settings).stdout
    first = project.uses(settings)[0]
    assert first["caption"].startswith("qlv")
    for line in (
        "a lora of rank 4, alpha 4 in",
        "the denoiser at 0.0002; text encoders at 5e-05",
        "Predicts  flow, from the family",
        "Captions  5 of 6 images; 1 missing",
        f'the encoders get {json.dumps(first["caption"], ensure_ascii=False)} for "{first["name"]}"',
        "Masks     none",
    ):
        assert line in printed


def test_a_batch_larger_than_the_dataset_is_shown_as_it_will_be(project):
    settings = {"train.batch_size": 65536, "train.accumulation": 65536, "train.steps": 1}
    result = project.gesso("plan", settings=settings)
    assert "1 step of 6 images" in result.stdout
    assert "larger than the dataset" in result.stderr
    assert project.plan(settings)["global_batch"] == len(project.train(settings)[0]["samples"])


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
def test_the_plan_and_the_export_describe_the_tensors_of_init_from(project, kind):
    shared = ONE_STEP | {"adapter.name": kind} | ({"adapter.factor": 2} if kind == "lokr" else {})
    project.train(shared | {"adapter.rank": 8, "adapter.alpha": 2, "output.dir": "first"})
    settings = shared | {"adapter.init_from": "first/exports/cat-000001.safetensors"}
    assert [project.plan(settings)["adapter"][key] for key in ("rank", "alpha")] == [8, 2]
    printed = project.gesso("train", settings=settings | {"adapter.rank": 16, "adapter.alpha": 16}).stderr
    assert "The config has rank 16 and alpha 16, but adapter.init_from has rank 8 and alpha 2" in printed
    header = metadata(project.run / "exports/cat-000001.safetensors")
    assert (header["ss_network_dim"], header["ss_network_alpha"]) == ("8", "2")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_init_from_that_is_not_finite_is_refused_before_the_start(project, value):
    project.train(ONE_STEP | {"output.dir": "first"})
    tensors = read_tensors(project.folder / "first/exports/cat-000001.safetensors")
    tensors[max(tensors)][-1, -1] = value
    save_file(tensors, project.folder / "bad.safetensors")
    project.refuses("bad.safetensors", "NaN or infinity", settings={"adapter.init_from": "bad.safetensors"})
    assert not project.run.exists()


def test_every_mark_of_v_prediction_is_read(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base", "SINGLE_FILE"))
    file, parts = project.single_file()
    tensors, settings, empty = read_tensors(file), parts | {"model.path": file}, torch.zeros(0)

    def prediction(more, header, given=None):
        save_file(tensors | more, file, header)
        return tuple(project.plan(settings | (given or {}))["prediction"].values())

    assert prediction({}, {}) == ("epsilon", False, "the default, since the model has no mark")
    assert prediction({"v_pred": empty, "ztsnr": empty.clone()}, {}) == ("v", True, "the file's v_pred tensor")
    for key, value in [
        ("modelspec.predict_key", "v"),
        ("modelspec.prediction_type", "v_prediction"),
        ("ss_v_parameterization", "True"),
    ]:
        assert prediction({}, {key: value}) == ("v", False, f"the file's {key}")
    project.refuses("model.prediction", "ss_v_parameterization", settings=settings | {"model.prediction": "epsilon"})

    assert prediction({}, {"modelspec.prediction_type": "x0"}, {"model.prediction": "v"})[0] == "v"
    project.refuses('modelspec.prediction_type is "x0"', "model.prediction", settings=settings)
    file.with_suffix(".yaml").write_text('model:\r\n  params:\r\n    parameterization: "v"  # not eps\r\n')
    assert prediction({}, {}) == ("v", False, "parameterization in single.yaml")


def test_a_stated_prediction_trains_and_exports_as_a_marked_model_does(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base", "SINGLE_FILE"))
    marked = shutil.copytree(project.model, tmp_path / "marked") / "scheduler/scheduler_config.json"
    marks = {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True}
    marked.write_text(json.dumps(json.loads(marked.read_text()) | marks))
    expected = project.train(ONE_STEP | {"model.path": "marked", "output.dir": "expected"})

    stated = ONE_STEP | {"model.prediction": "v", "model.zero_terminal_snr": True}
    file, parts = project.single_file()
    from_file = project.train(stated | parts | {"model.path": file, "output.dir": "file"})
    assert column(from_file, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)
    from_folder = project.train(stated | {"adapter.name": "none", "output.single_file": True})
    assert column(from_folder, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)
    exported = json.loads((project.run / "exports/cat-000001/scheduler/scheduler_config.json").read_text())
    assert exported.items() >= marks.items()
    assert read_tensors(project.run / "exports/cat-000001.safetensors").keys() >= {"v_pred", "ztsnr"}


def test_a_denoiser_loads_under_each_tools_prefix(standin, tmp_path):
    project = Project(tmp_path, standin("flux1-dev", "SINGLE_FILE"))
    file, parts = project.single_file()
    tensors = {name: value for name, value in read_tensors(file).items() if not name.startswith(("vae", "first_stage"))}
    expected = column(project.train(ONE_STEP), "loss")
    for number, prefix in enumerate(["diffusion_model.", "model.", "transformer.", "module._orig_mod."]):
        save_file({prefix + name: value for name, value in tensors.items()}, file)
        metrics = project.train(ONE_STEP | parts | {"model.path": file, "output.dir": f"run-{number}"})
        assert column(metrics, "loss") == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("part", "key", "value", "words"),
    [
        ("transformer", "num_layers", 10_000_000, "from 0 to 512"),
        ("transformer", "num_single_layers", -1, "from 0 to 512"),
        ("text_encoder", "num_hidden_layers", 5000, "from 0 to 512"),
        ("vae", "layers_per_block", 513, "from 0 to 512"),
        ("vae", "block_out_channels", [32] * 70, "at most 8"),
    ],
)
def test_a_count_in_a_models_config_has_a_limit(project, part, key, value, words):
    file = project.own_model() / part / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    project.refuses(file, key, words, words=("plan",))


def test_counts_that_multiply_have_a_limit(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base", "SINGLE_FILE"))
    file = project.own_model() / "unet/config.json"
    counts = {"layers_per_block": 500, "transformer_layers_per_block": 500}
    file.write_text(json.dumps(json.loads(file.read_text()) | counts))
    project.refuses("unet/config.json", "2048 blocks", words=("plan",))


def test_a_name_that_exports_make_too_long_is_refused_by_the_plan(project):
    settings = ONE_STEP | {"train.ema.decay": 0.9}
    message = project.refuses("output.name", "255", settings=settings | {"output.name": "猫" * 80}, words=("plan",))
    longest = "c" * int(re.search(r"Shorten it to (\d+)", message)[1])
    project.train(settings | {"output.name": longest})
    assert max(map(len, project.names("exports"))) == 255


def test_a_marker_in_a_sample_prompt_becomes_the_trigger(project):
    prompts = {
        "sample.prompts": ["[trigger] in red", "qlv in red", "in red"],
        "sample.steps": 1,
        "data.0.trigger": "qlv",
    }
    project.train(ONE_STEP | prompts)
    marked, written, without = (file.read_bytes() for file in sorted(project.run.glob("samples/cat-000001-*.png")))
    assert marked == written != without
