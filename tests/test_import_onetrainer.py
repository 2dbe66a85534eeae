"""`gesso import` on OneTrainer's files. The expected values follow from its meanings and defaults."""

import shutil

from importing import own


def test_onetrainer(standin, project):
    result = own(project, "onetrainer/config.json")
    result.has(
        {"adapter.name": "dora", "adapter.rank": 16, "adapter.alpha": 1, "adapter.targets": ["*attn1*", "*ff.net*"]}
    )
    result.has({"optimizer.lr": 4e-4, "optimizer.text_encoder_lr": 1e-4, "optimizer.eps": [1e-20, 0.01]})
    result.has({"scheduler.cycles": 3, "scheduler.warmup_steps": 100, "scheduler.final_lr": 1e-4})
    result.has(
        {"train.max_grad_norm": 0, "train.precision": "fp16", "output.name": "fox", "output.export_every": "2 epochs"}
    )
    result.has(
        {
            "data.0.repeats": 3,
            "data.0.flip": True,
            "data.0.captions.keep": 1,
            "data.0.masks": "photos",
            "data.1.path": None,
        }
    )
    assert result.values["sample.prompts"] == [
        {"prompt": "a fox", "seed": 42, "size": "768x768", "sampler": "dpmpp_2m"}
    ]
    assert result.unsupported() == {"concepts.0.image.enable_random_hue"}
    shutil.copy(project.photos / "coffee.png", project.photos / "coffee-masklabel.png")
    assert project.plan({"model.path": standin("sdxl-base"), "data.0.resolution": 64})["pictures"] == 6
