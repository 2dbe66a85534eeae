"""The plan's time: its sum, the cards, what a run records, and the advice. `./dev bench estimate` times real runs."""

import json
import re
import shutil

import pytest
from PIL import Image
from support import Project, release_data

GIB = 2**30
SAMPLES = {"sample.prompts": ["a cat"], "sample.steps": 2}


def full_size(folder, release, resolution=1024):
    project = Project(folder, release_data(f"releases/{release}"))
    shutil.rmtree(project.photos)
    project.add_picture("wall.png", Image.new("RGB", (1024, 1024)))
    config = project.config.read_text().replace("resolution = 64", f"resolution = {resolution}")
    project.config.write_text(config.replace('precision = "fp32"', ""))
    return project


def records(project):
    return list((project.folder / "xdg-cache/gesso/pace").iterdir())


def test_the_run_is_the_sum_of_what_recurs_in_it(project):
    settings = SAMPLES | {"data.0.holdout": 0.2, "train.steps": 100, "memory.save_in_background": False}
    keys = ["sample.every", "train.holdout_every", "output.save_every", "output.export_every"]
    once = project.plan(settings | dict.fromkeys(keys, 100))
    often = project.plan(settings | dict.fromkeys(keys, 30) | {"sample.prompts": ["a cat", "a dog"]})
    assert once["timing"] == "calculated"
    assert once["seconds"] == once["seconds_left"] == pytest.approx(sum(once["seconds_in"].values()))
    assert once["seconds_in"]["updates"] == pytest.approx(100 * once["seconds_per_update"])
    growth = {name: often["seconds_in"][name] / seconds for name, seconds in once["seconds_in"].items()}
    assert growth.pop("encoding") > 1  # by a prompt
    # After steps 30, 60, 90 and 100. Samples are also drawn before the first.
    assert growth == pytest.approx({"starting": 1, "updates": 1, "validation": 4, "sampling": 2 * 5 / 2, "saving": 4})


def test_a_list_of_resolutions_takes_the_mean_of_their_steps(project):
    low, high, both = (
        project.with_one_picture().plan({"data.0.resolution": resolution, "data.0.upscale": True}, "--gpu", "t4")
        for resolution in (128, 512, [128, 512])
    )
    assert high["seconds_per_update"] > 2 * low["seconds_per_update"]
    mean = (low["seconds_per_update"] + high["seconds_per_update"]) / 2
    assert both["seconds_per_update"] == pytest.approx(mean, rel=0.03)
    assert (both["pictures"], both["resolutions"]) == (1, [128, 512])


def test_a_run_makes_later_plans_measured_and_a_damaged_record_is_passed_over(project):
    later = {"output.dir": "later", "memory.budget": "1GiB", "memory.host_budget": "1GiB"}
    calculated = project.with_one_picture().plan(later)
    project.train()
    assert json.loads((project.run / "plan.json").read_text())["timing"] == "calculated"
    [file] = records(project)
    record = json.loads(file.read_text())
    [run] = record["runs"]
    assert run["calculated"] == pytest.approx(calculated["seconds_per_update"])

    run["measured"] = 7 * run["calculated"]
    record["runs"].append({"calculated": 1000, "measured": 1000})  # of steps that are nothing like these
    file.write_text(json.dumps(record))
    measured = project.plan(later)
    assert measured["timing"] == "measured"
    assert measured["seconds_per_update"] == pytest.approx(7 * calculated["seconds_per_update"])
    assert {key for key in measured if measured[key] != calculated[key]} == {
        *("timing", "seconds", "seconds_in", "seconds_left", "seconds_per_update")
    }
    resumed = project.gesso("plan", settings={"train.steps": 4000}).stdout
    assert re.search(r"^Time +about \w+, at [\d.]+ s a step, of which \w+ are left; measured", resumed, re.MULTILINE)
    assert project.plan(later | {"train.precision": "bf16"})["timing"] == "calculated"
    assert project.plan(later, "--gpu", "h100")["timing"] == "calculated"

    run["measured"] = -1
    for damaged in json.dumps(record), json.dumps(record)[:40], '{"version": 1, "runs": 3, "speeds": []}':
        file.write_text(damaged)
        assert project.plan(later) == calculated
    project.train(later | {"train.steps": 2})
    assert records(project) == [file]
    assert json.loads(file.read_text())["runs"][0]["measured"] > 0


def test_a_cache_folder_that_cannot_be_written_does_not_disturb_the_run(project):
    (project.folder / "xdg-cache").write_text("a file")
    assert "pace" not in project.with_one_picture().gesso("train", settings={"train.steps": 2}).stderr
    assert "The pace could not be kept" in (project.run / "train.log").read_text()


def test_a_named_card_gives_its_memory_its_type_and_its_kernels(project):
    project.config.write_text(project.config.read_text().replace('precision = "fp32"', ""))
    plan = project.plan({}, "--gpu", "NVIDIA GeForce RTX 4090")
    assert (plan["device"], plan["device_name"], plan["precision"]) == ("cuda:0", "RTX 4090", "bf16")
    assert 22.5 * GIB < plan["budget_bytes"] < 23 * GIB
    pair = project.plan({"train.batch_size": 2}, "--gpu", "rtx-4090", "--nproc", 2)
    assert (pair["ranks"], pair["budget_bytes"]) == (2, plan["budget_bytes"] - GIB)
    old = project.plan({"memory.budget": "8GiB"}, "--gpu", "Tesla T4")
    assert (old["precision"], old["budget_bytes"]) == ("fp16", 8 * GIB)
    project.refuses("the T4", "no bf16", settings={"train.precision": "bf16"}, words=("plan", "--gpu", "t4"))
    project.refuses("capability 8.9", settings={"compile.matmul": "fp8"}, words=("plan", "--gpu", "3090"))


def test_the_cards_are_listed_without_a_config_and_another_is_refused(project):
    project.config.unlink()
    names = [line.split()[0] for line in project.gesso("plan", "--gpu", "list").stdout.splitlines()[1:]]
    assert {"t4", "rtx3060", "rtx4090", "rtx5090", "a100", "h100", "b200"} < set(names)
    cards = json.loads(project.gesso("plan", "--gpu", "list", "--json").stdout)
    assert [card["name"] for card in cards] == names
    assert len(set(names)) == len(names)
    project.refuses('"rtx40900"', "Did you mean rtx4090?", "--gpu list", words=("plan", "--gpu", "rtx40900"))


def test_streaming_from_disk_is_named_with_its_cause(project):
    streamed = project.gesso("plan", settings={"memory.stream": "all"}).stdout
    assert re.search(r"^Warning +This run streams .* from disk .* remove memory\.stream\.$", streamed, re.MULTILINE)
    assert project.plan({"memory.stream": "all", "memory.pin": True})["disk_streaming"] == ""


def seconds_after(words, advice):
    return float(re.search(re.escape(words) + r".*? ([\d.]+) s \(", advice)[1])


def test_too_little_ram_names_a_way_off_the_disk_that_works(tmp_path):
    project = full_size(tmp_path, "flux2-klein-4b", 512)
    settings = {"memory.host_budget": "2GiB", "memory.recompute": "all", "memory.offload_inputs": False}
    settings |= {"memory.offload_optimizer": False, "memory.budget": "5.5GiB"}
    plan = project.plan(settings, "--gpu", "rtx3060")
    assert 'set memory.quantize = "int8", or raise memory.host_budget to' in plan["disk_streaming"]
    quantized = project.plan(settings | {"memory.quantize": "int8"}, "--gpu", "rtx3060")
    assert quantized["disk_streaming"] == ""
    assert seconds_after('"int8"', plan["advice"]) == pytest.approx(quantized["seconds_per_update"], rel=0.1)


def test_the_advice_gives_the_time_that_its_setting_does(tmp_path):
    project = full_size(tmp_path, "flux2-klein-4b")
    settings = {"train.steps": 2000, "memory.recompute": "all", "compile.name": "fused"}
    settings |= {"sample.prompts": ["a cat", "a dog"], "sample.steps": 30, "sample.every": 20}

    def plan(more):
        return project.plan(settings | more, "--gpu", "rtx4090")

    advice = plan({})["advice"]
    for key, value in ("data.resolution", 768), ("compile.matmul", "int8"):
        promised = seconds_after(f"{key} = {json.dumps(value)}", advice)
        assert plan({key.replace("data", "data.0"): value})["seconds_per_update"] == pytest.approx(promised, rel=0.1)
    minutes, seconds = re.search(r"sample.every = 1000 the run takes (\d+)m(\d+)s", advice).groups()
    fewer = plan({"sample.every": 1000})
    assert fewer["seconds"] == pytest.approx(60 * int(minutes) + int(seconds), abs=1)
    assert "Samples" not in fewer["advice"]


# Other trainers' seconds for a LoRA's step, as reported by: bmaltais/kohya_ss#1288, SimpleTuner's manual, NVIDIA's NeMo
# Automodel (second-hand), huggingface/diffusers#9258, musubi-tuner#1008, sorryhyun/anima_lora, and SimpleTuner's again.
@pytest.mark.parametrize(
    ("release", "card", "resolution", "batch", "settings", "published"),
    [
        ("sdxl-base", "rtx4090", 1024, 8, {}, 3.0),
        ("sd3.5-medium", "l40s", 1024, 3, {"adapter.rank": 128}, 1.607),
        ("flux1-dev", "h100", 512, 6, {"adapter.rank": 64, "memory.recompute": "none"}, 0.894),
        ("flux1-dev", "rtx3090", 1024, 1, {"memory.quantize": "fp8"}, 5.5),
        ("krea2-raw", "rtx3090", 1024, 1, {"compile.matmul": "int8-rotated"}, 5.3),
        ("anima", "rtx5060ti", 1024, 1, {"adapter.rank": 32, "memory.recompute": "none"}, 1.1),
        ("qwen-image", "l40s", 1024, 1, {"adapter.rank": 8}, 3.377),
    ],
)
def test_a_step_is_near_what_other_trainers_publish(tmp_path, release, card, resolution, batch, settings, published):
    """They launch several times as many kernels, and fuse fewer, so they may well take twice as long."""
    fixed = {"memory.recompute": "all", "memory.stream": "none", "memory.offload_inputs": False}
    fixed |= {"memory.offload_optimizer": False, "compile.name": "fused"}
    fixed |= dict.fromkeys(["train.batch_size", "memory.pass_size", "data.0.repeats"], batch)
    plan = full_size(tmp_path, release, resolution).plan(fixed | settings, "--gpu", card)
    assert published / 2 < plan["seconds_per_update"] < 1.25 * published
