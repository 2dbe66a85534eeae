"""`gesso import` on SimpleTuner's files. The expected values follow from its meanings and defaults."""

from importing import own


def test_simpletuner(project):
    result = own(project, "simpletuner/config.json")
    result.has({"model.path": "black-forest-labs/FLUX.1-dev", "adapter.alpha": 32, "adapter.dropout": 0.1})
    result.has({"train.steps": 2000, "train.batch_size": 4, "train.ema.decay": 0.995, "memory.quantize": "int8"})
    result.has(
        {"optimizer.name": "lion", "optimizer.weight_decay": 0.05, "scheduler.power": 0.8, "scheduler.final_lr": 4e-7}
    )
    result.has({"objective.shift": "resolution", "objective.guidance": 1, "output.save_every": 250, "output.keep": 5})
    result.has(
        {"data.0.resolution": 1024, "data.0.repeats": 3, "data.0.crop": "random", "data.0.captions.dropout": 0.1}
    )
    result.has({"data.1.resolution": 512, "data.1.repeats": 1, "data.1.regularize": True, "data.2.path": None})
    assert [prompt["size"] for prompt in result.values["sample.prompts"]] == ["1024x1024", "832x1216"]
    assert result.unsupported() == {"webhook_config"}
    captions = {use["caption"] for use in project.uses({"model.path": project.model, "train.steps": 20})}
    assert captions == {
        "",
        "ohwx fox",
        "astronaut",
        "chelsea",
        "coffee",
        "rocket",
        "motorcycle left",
        "hubble deep field",
    }
