"""LoCon and LoHa against LyCORIS, a helper adapter against PEFT, and several adapters in one sample."""

import pytest
import torch
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from parity import (
    IN_ORDER,
    PICTURE,
    PROMPT,
    TOKENS,
    UPDATE,
    assert_same,
    check_gradients,
    difference,
    gesso_sample,
    our_picture,
    their_picture,
    twin,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from support import Project, refusal
from tasks import check_losses, check_run, usual_losses

from tools.reference import trained
from tools.reference.dumps import under
from tools.reference.families import load_reference

MODULES = {"locon": LoConModule, "loha": LohaModule}
TRAINING = PICTURE | {"adapter.rank": 2, "optimizer.lr": 0.03, "sample.prompts": [PROMPT]}


def add_lycoris(reference, kind, linear=(2, 3), convolution=(2, 3), **options):
    """On the layers that sd-scripts' LoCon takes, with a rank and an alpha for each sort. By their paths."""
    trained.freeze(reference)
    modules = {}
    for path, layer in list(reference.denoiser.named_modules()):
        is_chosen = any(word in path for word in (".attentions.", ".resnets.", "samplers."))
        if is_chosen and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            sizes = convolution if getattr(layer, "kernel_size", None) == (3, 3) else linear
            modules[path] = MODULES[kind](kind, layer, 1, *sizes, **options)
            modules[path].apply_to()
    return modules


def twins_in(modules, weights):
    twins = {
        f"unet.{path}.{name.removesuffix('.weight')}": [parameter]
        for path, module in modules.items()
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }
    assert twins.keys() == weights.keys()
    for name, [part] in twins.items():
        part.data.copy_(weights[name].view_as(part))
    return twins


def kohya_stem(path):
    """SD 1.5's files have diffusers' paths."""
    return "lora_unet_" + path.replace(".", "_")


@pytest.mark.parametrize(("release", "rank", "recompute"), [("sdxl-base", 2, "all"), ("sd1.5", 5, "none")])
@pytest.mark.parametrize("kind", MODULES)
def test_they_train_as_lycoris(standin, tmp_path, kind, release, rank, recompute):
    own = {"adapter.name": kind, "adapter.rank": rank, "adapter.conv_rank": 3, "memory.recompute": recompute}
    dump = Project(tmp_path, standin(release)).probe("gradients", UPDATE | own | {"adapter.conv_alpha": 0.5})
    reference = load_reference(standin(release))
    modules = add_lycoris(reference, kind, (rank, UPDATE["adapter.alpha"]), (3, 0.5))
    check_gradients(reference, twins_in(modules, under(load_file(dump), "weights")), dump)


@pytest.mark.parametrize("kind", MODULES)
def test_a_slider_scales_convolutions_and_other_kinds_by_the_row(standin, tmp_path, kind):
    prompts = {"objective.name": "slider", "objective.positive": "red", "objective.negative": "blue"}
    settings = UPDATE | prompts | {"adapter.name": kind, "adapter.rank": 2, "adapter.alpha": 3}
    dump = load_file(Project(tmp_path, standin("sd1.5")).probe("gradients", settings))
    reference, batch = load_reference(standin("sd1.5")), under(dump, "updates/1/0")
    modules = add_lycoris(reference, kind)
    twins_in(modules, under(dump, "weights"))
    for strength, ours in zip((1, -1), batch["prediction"].chunk(2), strict=True):
        for module in modules.values():
            module.multiplier = strength
        torch.testing.assert_close(ours, reference.predict(batch, TOKENS, [""] * 6)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", MODULES)
def test_lycoris_on_our_export_gives_our_picture(standin, tmp_path, kind):
    project = Project(tmp_path, standin("sd1.5"))
    project.train(TRAINING | {"adapter.name": kind, "adapter.conv_rank": 3})
    export = project.run / "exports/cat-000004.safetensors"
    reference, tensors = load_reference(standin("sd1.5")), load_file(export)
    plain = their_picture(reference)
    for path, module in add_lycoris(reference, kind, (2, 2), (3, 3)).items():
        own = under({key.replace(".", "/", 1): tensor for key, tensor in tensors.items()}, kohya_stem(path))
        assert own["alpha"] == module.alpha
        assert not module.load_state_dict(own, strict=False).unexpected_keys
    theirs = their_picture(reference)
    assert difference(plain, theirs).mean() > 1
    assert_same(Image.open(project.run / "samples/cat-000004-1.png"), theirs)
    assert_same(our_picture(standin("sd1.5"), tmp_path, "--adapter", export), theirs)


def test_a_whole_difference_is_added_to_its_matrix(standin, tmp_path):
    reference, path = load_reference(standin("flux1-dev")), "transformer_blocks.0.attn.to_v"
    weight = reference.denoiser.get_submodule(path).weight
    change = torch.randn(weight.shape, generator=torch.manual_seed(0))
    save_file({f"transformer.{path}.diff": change}, tmp_path / "diff.safetensors")
    weight.data += 0.5 * change
    ours = our_picture(standin("flux1-dev"), tmp_path, "--adapter", f"{tmp_path}/diff.safetensors:0.5")
    assert_same(ours, their_picture(reference))


def test_diffusers_loads_a_locon_for_sdxl_in_both_forms(standin, tmp_path):
    model = standin("sdxl-base", "SINGLE_FILE")
    project = Project(tmp_path, model)
    project.train(TRAINING | {"adapter.name": "locon", "optimizer.lr": 0.01})
    for export in (project.run / "exports").iterdir():
        reference = load_reference(model)
        reference.pipeline.load_lora_weights(export)
        assert_same(Image.open(project.run / "samples/cat-000004-1.png"), their_picture(reference))


def add_random(reference, kind, file, **options):
    """To the reference, and as LyCORIS saves it."""
    tensors = {}
    for path, module in add_lycoris(reference, kind, **options).items():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter.data.normal_(std=0.1 if kind == "locon" else 0.25)
        tensors |= {f"{kohya_stem(path)}.{name}": value.contiguous() for name, value in module.state_dict().items()}
    save_file(tensors, file)
    return tensors


def test_lycoris_files_of_both_kinds_add_up_with_their_tucker_forms(standin, tmp_path):
    reference, words = load_reference(standin("sd1.5")), []
    torch.manual_seed(0)
    for number, (kind, core) in enumerate([("loha", "hada_t1"), ("locon", "lora_mid.weight"), ("loha", None)]):
        words += ["--adapter", tmp_path / f"{number}.safetensors"]
        tensors = add_random(reference, kind, words[-1], use_tucker=bool(core))
        assert not core or any(key.endswith(core) for key in tensors)
    assert_same(our_picture(standin("sd1.5"), tmp_path, *words), their_picture(reference))


def test_without_a_rank_for_convolutions_a_locon_is_the_lora(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base"))
    plain = project.plan()["trained_parameters"]
    assert project.plan({"adapter.name": "locon", "adapter.conv_rank": 0})["trained_parameters"] == plain
    assert project.plan({"adapter.name": "locon"})["trained_parameters"] > plain


@pytest.mark.parametrize("more", [{"adapter.name": "locon", "adapter.dropout": 0.1}, {"adapter.name": "loha"}])
def test_each_resumes_and_takes_what_was_forecast(standin, tmp_path, more):
    check_run(Project(tmp_path, standin("sdxl-base")), more)


@pytest.fixture(scope="module")
def two_loras(standin, tmp_path_factory):
    """For FLUX.1, in diffusers' form."""
    project = Project(tmp_path_factory.mktemp("loras"), standin("flux1-dev"))
    for seed in (1, 2):
        project.train(TRAINING | {"train.seed": seed, "output.dir": f"run-{seed}", "sample.prompts": []})
    return [project.folder / f"run-{seed}/exports/cat-000004.diffusers.safetensors" for seed in (1, 2)]


def test_a_helper_is_on_in_training_as_a_frozen_adapter_of_pefts(standin, tmp_path, two_loras):
    settings = UPDATE | {"adapter.helper": two_loras[0], "memory.recompute": "all"}
    dump = Project(tmp_path, standin("flux1-dev")).probe("gradients", settings)
    reference, twins = twin(standin("flux1-dev"), under(load_file(dump), "weights"), settings)
    reference.pipeline.load_lora_weights(two_loras[0], adapter_name="helper")
    reference.pipeline.set_adapters(["default", "helper"])
    check_losses(dump, twins, usual_losses(reference, IN_ORDER))


def test_a_helper_is_off_in_samples_and_exports_and_on_in_validation(standin, tmp_path, two_loras):
    project = Project(tmp_path, standin("flux1-dev"))
    settings = TRAINING | {"data.0.holdout": 1, "output.export_every": 2, "optimizer.lr": 1e-9}
    plain = project.train(settings | {"output.dir": "plain"})
    helped = project.train(settings | {"adapter.helper": two_loras[0]})
    for key in ("loss", "holdout_loss"):
        assert helped[-1][key] != pytest.approx(plain[-1][key], rel=1e-3)
    base = their_picture(load_reference(standin("flux1-dev")))
    assert_same(Image.open(project.run / "samples/cat-000004-1.png"), base)
    assert_same(our_picture(project.model, tmp_path, "--adapter", project.run / "exports/cat-000004.safetensors"), base)


def test_a_helper_resumes_and_is_forecast(standin, tmp_path, two_loras):
    check_run(Project(tmp_path, standin("flux1-dev")), {"adapter.helper": two_loras[0], "memory.quantize": "int8"})


def test_a_helper_for_a_text_encoder_is_refused(project):
    project.train({"adapter.text_encoders": True, "train.steps": 1})
    helper = {"adapter.helper": "run/exports/cat-000001.safetensors", "output.dir": "other"}
    project.refuses("adapter.helper", "only the denoiser", settings=helper, words=("plan",))


def test_several_adapters_give_diffusers_picture(standin, tmp_path, two_loras):
    reference = load_reference(standin("flux1-dev"))
    for name, file in zip("ab", two_loras, strict=True):
        reference.pipeline.load_lora_weights(file, adapter_name=name)
    reference.pipeline.set_adapters(["a", "b"], [0.8, -0.4])
    odd_name = tmp_path / "first:2"
    odd_name.symlink_to(two_loras[0])
    words = ["--adapter", odd_name, "--adapter", f"{two_loras[1]}:-0.4", "--strength", 0.8]
    assert_same(our_picture(standin("flux1-dev"), tmp_path, *words), their_picture(reference))
    refusal(gesso_sample(standin("flux1-dev"), tmp_path / "x.png", "--adapter", "a:nan", status=2), "finite")
