"""Tensors that are not all stepped alike: LoRA+, Muon's matrices, and Prodigy's groups."""

import json

import pytest
import torch
from parity import IN_ORDER, LIMIT, TOKENS, UPDATE, twin
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from support import Project, column, read_tensors, relative_error

from tools.reference.dumps import read_updates, under
from tools.reference.trained import networks


def saved(project, step, file="weights"):
    return read_tensors(project.run / f"checkpoints/step-{step:06}/{file}.safetensors")


def test_lora_plus_follows_peft_in_the_denoiser_and_the_text_encoder(standin, tmp_path):
    model, steps, ratio, rates = standin("flux1-dev"), 3, 8, (1e-3, 3e-4)
    project = Project(tmp_path, model)
    settings = UPDATE | {"train.steps": steps, "train.global_batch": 2, "train.max_grad_norm": 0}
    settings |= {"adapter.text_encoders": True, "adapter.lr_ratio": ratio, "optimizer.weight_decay": 0}
    settings |= {"optimizer.lr": rates[0], "optimizer.text_encoder_lr": rates[1], "optimizer.eps": 1e-5}
    metrics = project.train(settings)
    dump = project.probe("gradients", settings)

    initial = under(load_file(dump), "initial")
    reference, twins = twin(model, initial, settings)
    optimizers = [
        create_loraplus_optimizer(network, torch.optim.AdamW, lr=rate, loraplus_lr_ratio=ratio, eps=1e-5)
        for network, rate in zip(networks(reference, text_encoders=True).values(), rates, strict=True)
    ]
    for line, passes in zip(metrics, read_updates(dump), strict=True):
        assert line["loss"] == pytest.approx(reference.accumulate(passes, TOKENS, IN_ORDER).item(), rel=LIMIT)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    ours = saved(project, steps)
    for folder in ("transformer", "text_encoder"):
        for side in ("lora_down", "lora_up"):
            names = [name for name in twins if name.startswith(folder) and name.endswith(side)]
            start, actual = (torch.cat([values[name].flatten() for name in names]) for values in (initial, ours))
            expected = torch.cat([part.flatten() for name in names for part in twins[name]])
            assert (expected - start).abs().max() > 1e-5
            assert relative_error(actual - start, expected - start) < 1e-3, (folder, side)


def test_the_ratio_leaves_a_doras_magnitudes_alone_as_in_lycoris(project):
    """Down matrices have no gradient in the first step, so all else differs only by its rate."""
    settings = {"adapter.name": "dora", "train.steps": 1}
    project.train(settings | {"output.dir": "plain"})
    project.train(settings | {"adapter.lr_ratio": 4})
    plain = load_file(project.folder / "plain/checkpoints/step-000001/weights.safetensors")
    assert {name.rpartition(".")[2] for name in plain} == {"lora_down", "lora_up", "magnitude"}
    assert any(value.any() for name, value in plain.items() if name.endswith("lora_up"))
    for name, value in saved(project, 1).items():
        assert value.equal(plain[name] * (4 if name.endswith("lora_up") else 1)), name


def test_the_ratio_may_change_on_a_resume(project):
    project.train({"train.steps": 1})
    printed = project.gesso("train", settings={"train.steps": 2, "adapter.lr_ratio": 4}).stderr
    assert "adapter.lr_ratio was 1.0 and is now 4.0" in printed


@pytest.mark.parametrize(("kind", "ratio"), [("locon", 4), ("loha", None), ("none", None)])
def test_a_kind_without_up_matrices_warns_that_the_ratio_is_not_used(project, kind, ratio):
    result = project.gesso("plan", "--json", settings={"adapter.name": kind, "adapter.lr_ratio": 4})
    assert (f'adapter.lr_ratio is not used, because adapter.name is "{kind}"' in result.stderr) == (ratio is None)
    assert json.loads(result.stdout)["adapter"].get("lr_ratio") == ratio


def test_muon_takes_the_blocks_matrices_and_the_plan_counts_its_state(project):
    settings = {"optimizer.name": "muon", "adapter.name": "none", "train.steps": 1}
    plan = project.with_one_picture().plan(settings)
    metrics = project.train(settings)
    weights, state = saved(project, 1), saved(project, 1, "optimizer")
    hidden = {name for name, value in weights.items() if "transformer_blocks." in name and value.ndim == 2}
    assert "transformer.x_embedder.weight" in weights.keys() - hidden
    assert state.keys() == {f"{name}/momentum" for name in hidden} | {
        f"{name}/{moment}" for name in weights.keys() - hidden for moment in ("mean", "square")
    }
    assert sum(tensor.nbytes for tensor in state.values()) == plan["phases"]["update"]["device"]["optimizer"]
    assert plan["peak_bytes"] == pytest.approx(max(column(metrics, "peak_bytes")), rel=0.1)


def test_each_network_and_each_new_word_has_its_own_d(project):
    settings = {"optimizer.name": "prodigy_schedule_free", "adapter.text_encoders": True, "train.steps": 6}
    settings |= {"embeddings.0.token": "<mochi>", "embeddings.0.init": "cat", "data.0.trigger": "<mochi>"}
    numbers = project.with_one_picture().train(settings)[-1]["optimizer"]
    assert {key for key in numbers if key.split(".")[-1] == "d"} == {
        "d",
        "text_encoder.d",
        "text_encoder.embeddings.0.d",
    }
