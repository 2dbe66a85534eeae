"""Textual inversion, pivotal tuning and Custom Diffusion, against diffusers."""

from itertools import pairwise

import pytest
import torch
from diffusers.models.attention_processor import CustomDiffusionAttnProcessor
from parity import IN_ORDER, PICTURE, TOKENS, UPDATE, assert_same, difference, twin
from PIL import Image
from safetensors.torch import load_file, save_file
from support import DEVICE, Project, call, read_tensors, refusal
from tasks import ONE_STEP, check_losses, check_run, usual_losses

from tools.programs import GESSO, set_flags
from tools.reference import trained
from tools.reference.dumps import under
from tools.reference.families import load_reference

WORD = "<mochi>"
PROMPT = f"a photo of {WORD} on a table"
TAUGHT = {"embeddings.0.token": WORD, "embeddings.0.vectors": 2, "data.0.trigger": WORD}
ALONE = TAUGHT | {"adapter.name": "frozen"}
CAPTIONS = [f"{WORD}, {caption}" for caption in IN_ORDER]
KEYS = {"text_encoder": "clip_l", "text_encoder_2": "clip_g"}


def teach(reference, folder, rows, word=WORD):
    """With the true end token, so that transformers does not pool at a new one."""
    encoder = getattr(reference.pipeline, folder)
    tokenizer = getattr(reference.pipeline, folder.replace("text_encoder", "tokenizer"))
    reference.pipeline.load_textual_inversion(rows, token=word, text_encoder=encoder, tokenizer=tokenizer)
    getattr(encoder, "text_model", encoder).eos_token_id = tokenizer.eos_token_id
    return encoder.get_input_embeddings()


def trained_rows(reference, weights):
    twins = {}
    for name, rows in weights.items():
        if name.endswith(".embeddings.0"):
            table = teach(reference, name.partition(".")[0], rows)
            own, others = rows.clone().requires_grad_(), table.weight.detach()[: -len(rows)]
            table.forward = lambda ids, both=(others, own): torch.cat(both)[ids]
            twins[name] = [own]
    return twins


def pictures(reference, model, folder, *words):
    """Gesso's, and the reference's."""
    settings = set_flags(PICTURE | {"train.precision": "fp32", "train.device": DEVICE})
    call(GESSO, "sample", "--model", model, "--prompt", PROMPT, "--out", folder / "out.png", *settings, *words)
    options = {"num_inference_steps": 5, "guidance_scale": 2.5, "width": 96, "height": 64}
    return Image.open(folder / "out.png").copy(), reference.draw(
        PROMPT, TOKENS, generator=torch.Generator("cpu").manual_seed(7), **options
    )


@pytest.mark.parametrize("release", ["sdxl-base", "flux1-dev"])
def test_textual_inversion_trains_only_the_new_rows(standin, tmp_path, release):
    settings = ONE_STEP | ALONE
    dump = Project(tmp_path, standin(release)).probe("gradients", settings | {"memory.recompute": "all"})
    reference = load_reference(standin(release))
    trained.freeze(reference)
    check_losses(dump, trained_rows(reference, under(load_file(dump), "weights")), usual_losses(reference, CAPTIONS))


def test_pivotal_tuning_trains_them_beside_a_lora(standin, tmp_path):
    settings = UPDATE | TAUGHT | {"adapter.text_encoders": True}
    dump = Project(tmp_path, standin("sdxl-base")).probe("gradients", settings)
    weights = under(load_file(dump), "weights")
    reference, twins = twin(standin("sdxl-base"), {key: x for key, x in weights.items() if "lora" in key}, settings)
    check_losses(dump, twins | trained_rows(reference, weights), usual_losses(reference, CAPTIONS))


def test_rows_start_as_their_words_or_as_noise_that_keeps_the_tables_deviation(standin, tmp_path):
    project, reference = Project(tmp_path, standin("sd1.5")), load_reference(standin("sd1.5"))
    second = {"embeddings.1.token": "<b>", "embeddings.1.init": "red cat", "data.0.trigger": f"{WORD} <b>"}
    settings = ALONE | second | {"embeddings.0.vectors": 20, "optimizer.name": "sgd", "train.max_grad_norm": 0}
    settings |= {"embeddings.0.lr": 30, "embeddings.1.train_share": 0.5, "optimizer.lr": 1, "output.export_every": 1}
    first = under(read_tensors(project.probe("gradients", settings)), "initial")
    table = reference.pipeline.text_encoder.get_input_embeddings().weight
    ids = reference.pipeline.tokenizer("red cat", add_special_tokens=False).input_ids
    assert first["text_encoder.embeddings.1"].equal(table[ids])
    assert first["text_encoder.embeddings.0"].std() == pytest.approx(table.std().item(), rel=0.15)

    metrics = project.train(settings)
    noise, words = (
        [load_file(project.run / f"exports/cat-00000{step}.{name}.embedding.safetensors")["clip_l"] for step in "1234"]
        for name in ("mochi", "b")
    )
    assert [before.equal(after) for before, after in pairwise(words)] == [False, True, True]
    # Undoing the script's (deviation / own) ** 0.1 leaves a step of SGD, whose size the metrics give.
    stepped = noise[0] * (noise[0].std() / table.std()) ** (0.1 / 0.9)
    moves = (stepped - first["text_encoder.embeddings.0"]).norm() / 30, (words[0] - table[ids]).norm()
    assert torch.stack(moves).norm().item() == pytest.approx(metrics[0]["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("release", ["sdxl-base", "sd1.5", "flux1-dev"])
def test_load_textual_inversion_on_our_export_gives_our_picture(standin, tmp_path, release):
    project, reference = Project(tmp_path, standin(release)), load_reference(standin(release))
    project.train(PICTURE | TAUGHT | {"optimizer.lr": 0.02, "embeddings.0.lr": 0.3, "sample.prompts": [PROMPT]})
    stem = project.run / "exports/cat-000004"
    rows = load_file(f"{stem}.embedding.safetensors")
    assert rows.keys() == ({"clip_l", "clip_g"} if release == "sdxl-base" else {"clip_l"})
    for folder, key in KEYS.items():
        if key in rows:
            teach(reference, folder, rows[key])
    reference.pipeline.load_lora_weights(f"{stem}.diffusers.safetensors")
    words = "--adapter", f"{stem}.safetensors", "--embedding", f"{stem}.embedding.safetensors"
    ours, theirs = pictures(reference, standin(release), tmp_path, *words)
    assert_same(ours, theirs)
    assert_same(Image.open(project.run / "samples/cat-000004-1.png"), theirs)


def test_other_trainers_embeddings_load_under_their_own_names(standin, tmp_path):
    model, reference = standin("flux1-dev"), load_reference(standin("flux1-dev"))
    torch.manual_seed(0)
    clip, t5, table = torch.randn(16), torch.randn(3, 40), torch.randn(2, 16)
    files = {"learned": {WORD: clip}, WORD: {"t5": t5}, "table": {"emb_params": table}}
    words = []
    for name, tensors in files.items():
        save_file(tensors, tmp_path / f"{name}.safetensors")
        words += ["--embedding", tmp_path / f"{name}.safetensors"]
    plain = pictures(reference, model, tmp_path)[0]
    teach(reference, "text_encoder", clip)
    teach(reference, "text_encoder_2", t5)
    ours, theirs = pictures(reference, model, tmp_path, *words[:4])
    assert_same(ours, theirs)
    assert difference(ours, plain).mean() > 0.5
    assert difference(pictures(reference, model, tmp_path, *words)[0], ours).mean() > 0.1


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"clip_l": torch.ones(1, 64), "clip_g": torch.ones(1, 1280)}, ["clip_g", "no text encoder of FLUX.1"]),
        ({"<a>": torch.ones(1, 7)}, ["<a>", "[1, 7]"]),
        ({"clip_l": torch.full((1, 64), torch.nan)}, ["NaN"]),
    ],
)
def test_an_embedding_that_does_not_fit_is_refused(project, tensors, words):
    save_file(tensors, project.folder / "e.safetensors")
    command = "sample", "--config", "gesso.toml", "--prompt", "a", "--out", "a.png", "--embedding", "e.safetensors"
    refusal(project.gesso(*command, status=2), "e.safetensors", *words)


def test_custom_diffusion_trains_as_its_attention_processor(standin, tmp_path):
    settings = ONE_STEP | TAUGHT | {"adapter.name": "custom_diffusion"}
    dump = Project(tmp_path, standin("sd1.5")).probe("gradients", settings)
    reference, weights = load_reference(standin("sd1.5")), under(load_file(dump), "weights")
    trained.freeze(reference)
    twins = trained_rows(reference, weights)
    for path, layer in list(reference.denoiser.named_modules()):
        if path.endswith(".attn2"):
            sizes = {"hidden_size": layer.to_k.out_features, "cross_attention_dim": layer.to_k.in_features}
            layer.set_processor(CustomDiffusionAttnProcessor(train_kv=True, train_q_out=False, **sizes))
            for name in ("to_k", "to_v"):
                own = getattr(layer.processor, f"{name}_custom_diffusion").weight
                own.data = getattr(layer, name).weight + weights[f"unet.{path}.{name}.diff"]
                twins[f"unet.{path}.{name}.diff"] = [own]
    check_losses(dump, twins, usual_losses(reference, CAPTIONS))


def test_diffusers_on_our_custom_diffusion_gives_our_picture(standin, tmp_path):
    project, reference = Project(tmp_path, standin("sd1.5")), load_reference(standin("sd1.5"))
    project.train(TAUGHT | {"adapter.name": "custom_diffusion", "optimizer.lr": 0.05})
    exports = project.run / "exports"
    teach(reference, "text_encoder", load_file(exports / "cat-000004.embedding.safetensors")["clip_l"])
    words = ["--embedding", exports / "cat-000004.embedding.safetensors"]
    plain = pictures(reference, project.model, tmp_path, *words)[0]
    # Without the pipeline, diffusers 0.43 reads the file and applies nothing.
    reference.denoiser.load_attn_procs(
        exports, weight_name="cat-000004.diffusers.safetensors", _pipeline=reference.pipeline
    )
    ours, theirs = pictures(reference, project.model, tmp_path, *words, "--adapter", exports / "cat-000004.safetensors")
    assert_same(ours, theirs)
    assert difference(ours, plain).mean() > 1


@pytest.mark.parametrize("name", ["frozen", "lora", "custom_diffusion"])
def test_each_resumes_and_takes_what_was_forecast(standin, tmp_path, name):
    check_run(Project(tmp_path, standin("sdxl-base")), TAUGHT | {"adapter.name": name}, 512)


def test_a_run_does_not_go_on_with_another_token(project):
    settings = ALONE | {"data.0.trigger": f"{WORD}, <b>"}
    project.train(settings)
    project.refuses("embeddings.0.token was", settings=settings | {"embeddings.0.token": "<b>", "train.steps": 6})


@pytest.mark.parametrize(
    ("release", "settings", "words"),
    [
        ("sd1.5", {"adapter.name": "frozen"}, ["nothing would be trained"]),
        ("sd1.5", {"embeddings.0.token": WORD}, ["no caption has it", "data.trigger"]),
        ("sd1.5", {"embeddings.0.token": "a"}, ["already has as a word"]),
        ("sd1.5", {"embeddings.0.token": "two words"}, ["one word"]),
        ("sd1.5", {"embeddings.0.init": "cat"}, ["embeddings.0.token"]),
        ("sd1.5", TAUGHT | {"embeddings.1.token": WORD.upper()}, ["both have the token"]),
        ("sd1.5", TAUGHT | {"embeddings.0.init": WORD}, ["embeddings.0.init has a new token"]),
        ("sd1.5", ALONE | {"adapter.text_encoders": True}, ["adapter.text_encoders", '"frozen"']),
        ("z-image", TAUGHT, ["[[embeddings]]", "Z-Image"]),
        ("flux1-dev", {"adapter.name": "custom_diffusion"}, ['"custom_diffusion"', "FLUX.1"]),
    ],
)
def test_what_cannot_be_taught_is_refused_by_the_plan(standin, tmp_path, release, settings, words):
    Project(tmp_path, standin(release)).refuses(*words, settings=settings, words=("plan",))
