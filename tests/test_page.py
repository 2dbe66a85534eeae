"""The page of `gesso serve`, in Chromium. Buttons are pressed by keyboard."""

import json

import pytest
from safetensors.numpy import load_file
from support import column
from tasks import add_partners

from tools.page import find_chromium, open_browser
from tools.programs import ROOT, read_metrics

pytestmark = pytest.mark.skipif(not find_chromium(), reason="chromium and chromedriver are not installed")
CHOSEN = {"model.path": "model", "data.0.path": "photos", "output.name": "cat", "train.device": "cpu"}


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
    assert (run / f"checkpoints/step-{len(read_metrics(run)):06}").exists()
    page.press("Resume")
    page.find("h1", "finished")
    assert column(read_metrics(run), "step") == list(range(1, 1201))
    page.press("cat-001200.safetensors")
    file = downloads / "cat-001200.safetensors"
    page.until(file.exists)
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
    assert page.find("[id='train.epochs']").get_property("value") == "6"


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


def test_dropped_files_become_the_dataset(project, page):
    script = """const dataTransfer = new DataTransfer();
        for (const name of ["a.txt", "notes.md"]) dataTransfer.items.add(new File(["a cat"], name));
        arguments[0].dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));"""
    page.driver.execute_script(script, page.find(".drop"))
    page.find("[role=status]", "Uploaded 1 file. notes.md is neither")
    [caption] = project.folder.glob("uploads/*/*")
    assert (caption.read_text(), str(caption.parent)) == (
        "a cat",
        page.find("[id='data.0.path']").get_property("value"),
    )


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


def test_markup_is_shown_as_text(project, page):
    markup = "<img src=x onerror=alert(1)><b>bold"
    (project.photos / "coffee.txt").write_text(markup)
    (project.photos / f"{markup}.md").touch()
    page.fill(CHOSEN | {"output.name": markup, "sample.prompts": markup, "train.steps": 1})
    page.press("Dataset")
    page.find(".caption", markup)
    page.find(".excluded", markup)
    assert len(page.all(".crop")) == 6
    page.until(lambda: page.find(".frame img").get_property("naturalWidth") == 320)
    assert not page.all("main b")
    page.press("New run")
    page.press("Start training")
    page.find("h1", "finished")
    for selector in ("h1", ".samples th", ".exports", "pre"):
        page.find(selector, markup)
    assert not page.all("main b")
