"""The page of `gesso serve`, in Chromium. Buttons are pressed by keyboard."""

import base64
import json
import tomllib

import pytest
from PIL import Image
from safetensors.numpy import load_file
from support import column, files_in
from tasks import add_partners

from tools.page import find_chromium, open_browser
from tools.programs import ROOT, read_metrics

pytestmark = pytest.mark.skipif(not find_chromium(), reason="chromium and chromedriver are not installed")
CHOSEN = {"model.path": "model", "data.0.path": "photos", "output.name": "cat", "train.device": "cpu"}
MARKUP = "<img src=x onerror=alert(1)><b>bold"


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module")
def browser(downloads):
    with open_browser(downloads) as page:
        yield page


@pytest.fixture
def page(browser, server):
    browser.driver.get(server.address)
    yield browser
    browser.driver.get("about:blank")
    assert [line for line in browser.driver.get_log("browser") if line["source"] != "network"] == []


def value_of(page, key):
    return page.find(f"[id='{key}']").get_property("value")


def downloaded(page, folder, pattern):
    """Chromium first takes the name with an empty file."""
    return page.until(lambda: next((file for file in folder.glob(pattern) if file.stat().st_size), None))


def drop(page, files):
    script = """const dataTransfer = new DataTransfer();
        for (const [name, data] of arguments[1])
            dataTransfer.items.add(new File([Uint8Array.from(atob(data), (one) => one.charCodeAt(0))], name));
        arguments[0].dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));"""
    encoded = [[name, base64.b64encode(data).decode()] for name, data in files.items()]
    page.driver.execute_script(script, page.find(".drop"), encoded)


def test_from_dropped_images_to_a_resized_export_with_markup_as_text(project, page, downloads):
    files = files_in(project.photos) | {"notes.md": b"a cat"}
    del files["coffee.txt"]
    drop(page, files)
    page.find("[role=status]", "Uploaded 11 files. notes.md is neither")
    [dataset] = project.folder.glob("uploads/*")
    assert (files_in(dataset) | {"notes.md": b"a cat"}, value_of(page, "data.0.path")) == (files, str(dataset))
    (dataset / f"{MARKUP}.md").touch()
    page.fill({"output.name": MARKUP, "sample.prompts": MARKUP, "sample.steps": 2, "train.device": "cpu"})
    page.fill({"train.steps": 4, "output.save_every": 2, "adapter.rank": 4, "data.0.holdout": 1, "model.path": "model"})

    page.press("Dataset")
    page.find(".excluded", MARKUP)
    assert len(page.all(".crop")) == 6
    page.until(lambda: page.find(".frame img").get_property("naturalWidth") == 320)
    page.press("No caption 1")
    page.press("Add caption")
    page.find(".picture textarea").send_keys(MARKUP)
    page.press("Save caption")
    page.find(".caption", MARKUP)
    assert (dataset / "coffee.txt").read_text().strip() == MARKUP
    assert not page.all("main b")

    page.press("New run")
    page.press("Start training")
    page.find("h1", "finished")
    for selector in ("h1", ".samples th", ".exports", "pre"):
        page.find(selector, MARKUP)
    assert [one.text for one in page.all(".samples figcaption")] == ["Before training", "Step 4", "Step 2"]
    run = project.folder / "runs" / MARKUP
    _, best = min((line["holdout_loss"], line["step"]) for line in read_metrics(run) if "holdout_loss" in line)
    assert [one.text for one in page.all("a:has(+ .lowest)")] == [f"{MARKUP}-{best:06}.safetensors"]
    assert (
        page.find(".exports a", "for diffusers").get_attribute("download") == f"{MARKUP}-000004.diffusers.safetensors"
    )

    page.fill({"grid-strengths": "0.5, much"})
    page.press("Draw a grid")
    page.find("#grid-status", "should be a list of numbers")
    page.fill({"grid-strengths": "0.5, 1"})
    page.press("Draw a grid")
    page.find("#grid-status .busy")
    page.driver.refresh()
    page.find(".sheet", f"is that of step {best}")
    page.until(lambda: page.find(".sheet img").get_property("naturalWidth") == Image.open(run / "grids/grid.png").width)
    assert value_of(page, "grid-strengths") == "0.5, 1"

    page.find(f"[aria-label='Inspect or resize {MARKUP}-000004.safetensors']").send_keys(" ")
    assert "4, alpha 4" in page.find("dialog :is(.facts, .refusal)").text
    assert not page.all("b")
    page.fill({"resize-rank": 1})
    page.press("Resize")
    page.find("#resize-status", "of the update")
    page.press(f"{MARKUP}-000004-rank1")
    file = downloaded(page, downloads, "*rank1.safetensors")
    assert file.read_bytes() == (run / f"resized/{MARKUP}-000004-rank1.safetensors").read_bytes()
    assert {len(value) for name, value in load_file(file).items() if "lora_down" in name} == {1}


def test_a_run_is_extended_removed_put_back_and_cloned(project, page):
    project.train({"sample.prompts": ["a dog"], "sample.steps": 1, "output.save_every": 2, "adapter.rank": 3})
    Image.new("RGB", (64, 64)).save(project.run / "samples/cat-000002-1.png")  # as earlier releases wrote it
    config = project.run / "config.toml"
    config.write_text(config.read_text().replace("a dog", "a heron"))
    page.press("Runs")
    page.press("run")
    page.press("Extend")
    page.fill({"extend-count": 2})
    page.press("Train on")
    page.find("#step", "6 of 6")
    page.find("h1", "finished")
    page.until(lambda: len(page.all(".samples img")) == 4)
    labels = [image.get_attribute("alt") for image in page.all(".samples img")]
    assert labels == ["a heron, at step 6", "a dog, at step 0", "a dog, at step 4", "Prompt 1, at step 2"]

    page.press("Remove")
    page.find("main", "There are none yet")
    page.press("Put back")
    page.press("run")
    page.press("Clone")
    page.find("#updates", "6")
    keys = ("output.name", "adapter.rank", "train.steps", "sample.prompts", "data.0.holdout")
    assert [value_of(page, key) for key in keys] == ["run-2", "3", "6", "a heron", ""]
    assert not page.all(".why:not(:empty)")


def test_the_form_suggests_what_init_does_and_finds_other_trainers_names(project, page):
    project.gesso("init", "fresh", "--model", "model", "--data", "photos")
    written = tomllib.loads((project.folder / "fresh/gesso.toml").read_text())
    page.fill({"optimizer.lr": "0.00123"} | CHOSEN)
    page.find("#updates")
    page.find("[id='train.steps-why']", "6 images")
    assert value_of(page, "train.steps") == str(written["train"]["steps"])
    assert value_of(page, "optimizer.lr") == "0.00123"

    page.fill({"find": "--gradient-accumulation-steps"})
    page.find("#found", "kohya")
    page.press("train.accumulation")
    assert page.driver.switch_to.active_element.get_attribute("id") == "train.accumulation"
    page.fill({"data.0.resolution": "32, 64", "adapter.name": "none"})
    page.find("#plan .warning", "optimizer.lr")
    page.press("See the TOML")
    shown = tomllib.loads(page.find("dialog pre").text)
    assert (shown["data"][0]["resolution"], shown["optimizer"]["lr"]) == ([32, 64], 0.00123)


def test_from_an_empty_page_to_a_downloaded_lora(project, page, downloads):
    page.find("[aria-label='Browse for model.path']").click()
    page.press("model/")
    page.find("dialog .path", "/model")
    page.press("Use this folder")
    page.find("#upload").send_keys("\n".join(map(str, project.photos.iterdir())))
    page.find("[role=status]", "Uploaded 12 files")
    page.fill({"output.name": "cat", "train.steps": 1200, "sample.prompts": "a red circle", "train.device": "cpu"})
    page.find("#updates", "1,200")
    assert "token" not in page.driver.current_url
    page.press("See the TOML")
    page.find("dialog pre", "steps = 1200")
    page.press("Close")
    page.press("Start training")

    page.find("#step", "of 1,200")
    page.press("Sample now")
    page.until(
        lambda: page.find(".samples img").get_property("naturalWidth") == 64 or page.find(".samples a").send_keys("")
    )
    page.press("Stop")
    page.find("h1", "stopped")
    run = project.folder / "runs/cat"
    done = len(read_metrics(run))
    assert (run / f"checkpoints/step-{done:06}").exists()
    config = run / "config.toml"
    config.write_text(config.read_text().replace("steps = 1200", f"steps = {done + 3}"))  # the rest takes too long
    page.press("Resume")
    page.find("h1", "finished")
    assert column(read_metrics(run), "step") == list(range(1, done + 4))
    page.press(f"cat-{done + 3:06}.safetensors")
    file = downloaded(page, downloads, f"cat-{done + 3:06}.safetensors")
    assert file.read_bytes() == (run / "exports" / file.name).read_bytes()
    assert any(value.any() for name, value in load_file(file).items() if "lora_up" in name)


def test_two_ranks_fsdp_and_autotune_on_mixed_buckets_and_two_runs_on_one_chart(project, page):
    project.train()
    page.fill(CHOSEN | {"adapter.name": "none", "train.epochs": 1, "distributed.nproc": 2})
    page.fill({"distributed.strategy": "fsdp", "compile.name": "autotune"})
    page.press("Start training")
    page.find("h1", "finished")
    plan = json.loads((project.folder / "runs/cat/plan.json").read_text())
    assert (plan["ranks"], plan["strategy"], plan["compile"], len(plan["buckets"]), plan["updates"]) == (
        2,
        "fsdp",
        "autotune",
        3,
        3,
    )
    page.press("Runs")
    for name in ("cat", "run"):
        page.until(lambda name=name: page.find(f"[aria-label='Compare {name}']").send_keys(" ") or True)
    page.until(lambda: len(page.all("#comparison figure:first-child polyline")) == 2)
    page.find(".differences tr", "adapter.name none lora")
    page.find(".differences tr", "Steps done 3 4")


def test_a_run_on_a_gpu_shows_all_that_the_allocator_holds(project, page):
    lines = [json.dumps(line | {"reserved_bytes": 3 << 30}, separators=(",", ":")) for line in project.train()]
    (project.run / "metrics.jsonl").write_text("\n".join([*lines, ""]))
    page.press("Runs")
    page.press("run")
    page.find("main", "3.0 GiB")


def test_a_refused_setting_and_a_path_outside_show_at_their_fields(page, tmp_path_factory):
    page.fill(CHOSEN | {"adapter.rank": 0})
    page.find("[id='adapter.rank-error']", "from 1 to 4096")
    assert not page.find("button.primary").is_enabled()
    page.fill({"adapter.rank": 4, "data.0.path": tmp_path_factory.mktemp("outside")})
    page.find("[id='data.0.path-error']", "outside the folders")
    assert page.find("[id='adapter.rank-error']").text == ""


def test_an_outside_plugins_options_appear_and_an_import_fills_the_form(page):
    page.fill({"compile.name": "flaky", "compile.fault": "slow"})
    page.find("[id='compile.fault-help']", "What goes wrong")
    page.press("Import a config")
    page.find("#import-file").send_keys(str(ROOT / "tests/foreign/kohya/gui.json"))
    page.find("dialog pre", "factor -> adapter.factor = 8")
    assert value_of(page, "train.epochs") == "6"


def test_objectives_and_adapter_kinds_bring_their_options_and_take_them_away(page):
    page.fill(CHOSEN | {"objective.min_snr": 5, "adapter.name": "lokr", "adapter.factor": 4})
    page.fill({"objective.name": "careless", "objective.mistake": "none", "adapter.name": "shifting"})
    page.find("[id='objective.mistake-help']", "What it does wrong")
    assert page.all("[id='objective.min_snr'], [id='adapter.factor']") == []
    page.press("See the TOML")
    written = page.find("dialog pre", 'name = "careless"').text
    assert 'name = "shifting"' in written
    assert "factor" not in written


def test_pairs_are_shown_side_by_side_and_an_embedding_can_be_added(project, page):
    add_partners(project, "before")
    (add_partners(project, "worse") / "rocket.png").unlink()
    page.fill(CHOSEN | {"data.0.inputs": "before", "data.0.rejected": "worse", "objective.name": "orpo"})
    page.find(".refusal, .error:not(:empty)", "rocket.jpg: it has no rejected image")
    page.press("Dataset")
    page.find(".excluded", "it has no rejected image")
    roles = page.all(".paired:first-child .beside")[0].find_elements("css selector", ".role")
    assert [role.text for role in roles] == ["input", "liked", "rejected"]
    assert roles[0].rect["y"] == roles[2].rect["y"]
    assert len(page.all(".frame img")) == 15
    page.press("New run")
    page.fill({"adapter.rank": 4, "adapter.helper": ""})
    page.press("Add an embedding")
    page.fill({"embeddings.0.token": "<mochi>", "data.0.damaged": "exclude", "data.0.trigger": "<mochi>"})
    page.press("See the TOML")
    page.find("dialog pre", '[[embeddings]]\ntoken = "<mochi>"')


def test_a_failed_run_shows_its_cause(project, page):
    weights = project.model / "transformer/diffusion_pytorch_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100_000])
    page.fill(CHOSEN)
    page.press("Start training")
    page.find("h1", "failed")
    page.find(".refusal", str(weights))


def test_without_the_token_there_is_no_page(page, server):
    page.driver.delete_all_cookies()
    page.driver.get(server.address.split("?")[0])
    page.find("body", "The token is missing")


def test_captions_are_edited_replaced_and_undone_as_text(project, page):
    caption, markup = project.photos / "rocket.txt", '<b>a "cat"</b> & <img src=x>'
    caption.unlink()
    page.fill(CHOSEN | {"data.0.trigger": "sks"})
    page.press("Dataset")
    page.press("No caption 1")
    page.press("Add caption")
    caption.write_text("written elsewhere")
    page.find(".picture textarea").send_keys(markup + "\n")
    page.find(".editor .error", "changed to “written elsewhere”")
    page.press("Save caption")
    page.find(".caption", f"sks, {markup}")
    page.find(".filters", "No caption 0")
    page.press("Edit caption")
    assert page.find(".picture textarea").get_property("value") == caption.read_text() == markup
    page.press("Cancel")

    page.press("Replace…")
    page.fill({"replace-old": "<b>", "replace-new": "<i>"})
    page.find(".caption mark", "<b>")
    page.press("Replace in 1 caption")
    page.find("#caption-status", 'Replaced "<b>" with "<i>" in 1 caption.')
    page.find(".caption", "sks, <i>a")
    assert not page.all("main :is(b, i), .caption img")
    for message in ("Undid replacing", "Undid the edit"):
        page.press("Undo")
        page.find("#caption-status", message)
    assert caption.read_text() == "written elsewhere"
