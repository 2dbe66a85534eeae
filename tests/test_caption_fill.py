"""`gesso caption --endpoint`, against a server on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import threading

import pytest
from captioned import caption, texts_in, write_folder
from mock_vision import Vision, completion, failure
from PIL import Image
from support import refusal

from tools.programs import GESSO


@pytest.fixture
def vision(monkeypatch):
    monkeypatch.delenv("GESSO_CAPTION_KEY", raising=False)
    with contextlib.closing(Vision()) as server:
        yield server


def bare(tmp_path, count):
    return write_folder(tmp_path / "set", {f"{number:02}.png": None for number in range(count)})


def fill(folder, vision, *words, endpoint=None, model="llava:7b", **options):
    return caption(folder, "--endpoint", endpoint or f"http://{vision.host}/v1", "--model", model, *words, **options)


def test_only_missing_captions_are_filled_and_undo_removes_only_those(tmp_path, vision):
    given = {
        "a.txt": b"mine",
        "b.CAPTION": b"older",
        "c.txt": b"",
        "d.txt": b"caf\xe9",
        "metadata.csv": b"file_name,text\ne.png,a row\n",
    }
    images = [*(f"{name}.png" for name in "abcdef"), "f.jpg", "f_mask.png", "f-masklabel.png", "sub/g.png"]
    folder = write_folder(tmp_path / "set", given | dict.fromkeys(images))
    photo = Image.new("RGB", (3000, 1500), "blue")
    photo.paste("red", (0, 0, 1500, 1500))
    exif = Image.Exif()
    exif[0x0112] = 6  # its left side is the top
    photo.save(folder / "f.jpg", exif=exif)

    prompt = 'Say "tags",\\n\n<b>$(id)</b>\t\x1b é'
    result = fill(folder, vision, "--prompt", prompt)
    assert result.stdout == "Wrote 2 captions, and kept 6.\n"
    assert "Empty captions are kept too (1)" in result.stderr
    assert texts_in(folder) == given | {"f.txt": b"caption 1\n", "sub/g.txt": b"caption 2\n"}
    [(words, large), (_, small)] = vision.asked
    assert (words, large.size, small.size) == (prompt, (512, 1024), (64, 64))
    assert large.getpixel((256, 100)) == pytest.approx((255, 0, 0), abs=3)

    assert fill(folder, vision).stdout == "Wrote 0 captions, and kept 8.\n"
    assert caption(folder, "--undo").stdout == "Undid captioning by llava:7b, in 2 files.\n"
    assert (texts_in(folder), len(vision.asked)) == (given, 2)
    assert b"caption 2" in next(folder.glob(".gesso-undo/*.undone")).read_bytes()


def test_a_config_says_where_captions_are(tmp_path, vision):
    folder = write_folder(bare(tmp_path, 3), {"00.tags": b"mine"})
    (tmp_path / "rows.jsonl").write_text('{"file_name": "01.png", "text": "a row"}')
    (tmp_path / "gesso.toml").write_text(
        '[[data]]\npath = "set"\ncaptions = {extension = "tags", table = "rows.jsonl"}'
    )
    fill(folder, vision)
    assert texts_in(folder) == {"00.tags": b"mine", "02.tags": b"caption 1\n"}


def test_a_caption_that_appears_meanwhile_stays(tmp_path, vision):
    folder = bare(tmp_path, 5)
    rows = b"file_name,text\n02.png,a row\n"
    others = [
        {"00.txt": b"mine"},
        {"01.CAPTION": b"mine"},
        {"captions.csv": rows},
        {"captions.csv": rows + b"03.png,b"},
    ]
    vision.plan = [lambda files=files: write_folder(folder, files) and completion("late") for files in others]
    assert fill(folder, vision).stdout == "Wrote 1 caption, and kept 4.\n"
    assert texts_in(folder) == others[0] | others[1] | others[3] | {"04.txt": b"caption 5\n"}


def test_answers_are_cleaned_and_bad_ones_are_asked_for_again(tmp_path, vision):
    good = [
        (completion("<think>A dog?\nNo.</think>\n\na cat"), "a cat"),
        (completion("So the user wants\n</think>\na cat"), "a cat"),
        (completion("◁think▷Hm◁/think▷<answer>a cat</answer>"), "a cat"),
        (completion("a cat", reasoning_content="Hm"), "a cat"),
        (completion([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "a cat"}]), "a cat"),
        (completion(' "a cat,\r\n\x00\x1b asleep"\n'), "a cat, asleep"),
        (completion('"Open" and <b>"café"'), '"Open" and <b>"café"'),
    ]
    bad = [
        (completion(" \n"), "the answer is empty"),
        (completion("a cat that", "length"), "the server cut the answer short"),
        (completion(None, reasoning="Hm"), "the answer has only the model's thinking"),
        (completion("<think>Hm"), "the answer has only the model's thinking"),
        (completion(None, refusal="Not this one"), "the model refused (Not this one)"),
        (completion("I\u2019m sorry, but no."), "the model refused"),
        (completion("", "content_filter"), "the model refused"),
        (completion("cat " * 9000), "the answer is too long"),
        ((400, {"object": "error", "message": "too many tokens"}), "the server failed (status 400: too many tokens)"),
    ]
    folder = write_folder(bare(tmp_path, len(good + bad)), {"damaged.png": b"\x89PNG"})
    vision.plan = [failure(503, "Loading model")] + [reply for reply, _ in good + bad]
    result = fill(folder, vision, status=2)
    refusal(result, f"{len(bad) + 1} images got no caption", "damaged.png")
    written = {f"{number:02}.txt": f"{text}\n".encode() for number, (_, text) in enumerate(good)}
    assert texts_in(folder) == written
    for number, (_, reason) in enumerate(bad, len(good)):
        assert f"{number:02}.png gets no caption: {reason}" in result.stderr

    (folder / "damaged.png").unlink()
    assert fill(folder, vision).stdout == f"Wrote {len(bad)} captions, and kept {len(good)}.\n"
    assert texts_in(folder).items() >= written.items()


@pytest.mark.parametrize(
    ("spelling", "base"),
    [
        ("{}", "/v1"),
        ("HTTP://{}/v1/", "/v1"),
        ("http://{}/api/generate", "/v1"),
        ("http://{}/api/chat/completions", "/api"),
        ("http://{}/v1beta/openai/#/chat", "/v1beta/openai"),
    ],
)
def test_the_address_as_people_give_it(tmp_path, vision, spelling, base):
    vision.base = base
    assert fill(bare(tmp_path, 1), vision, endpoint=spelling.format(vision.host)).stdout.startswith("Wrote 1 ")


def test_what_stops_it_is_explained(tmp_path, vision):
    folder = bare(tmp_path, 12)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        refusal(fill(folder, vision, endpoint=address, status=2), f"Cannot connect to http://{address}/v1", "Start")
    refusal(fill(folder, vision, model="lava", status=2), 'has no model "lava"', 'one of: "llava:7b"')
    refusal(fill(folder, vision, endpoint=f"{vision.host}/other", status=2), "has no /chat/completions")
    message = refusal(fill(folder, vision, endpoint=f"me:hunter2@{vision.host}", status=2), "GESSO_CAPTION_KEY")
    assert "hunter2" not in message
    for plan, words in (
        ([failure(500, "image input is not supported - hint: you may need to provide the mmproj")], "takes no images"),
        ([(401, {"error": "Unauthorized"})], "wants a key (status 401: Unauthorized). Set GESSO_CAPTION_KEY"),
        ([(200, b"<html>")], "does not answer with a chat completion"),
        ([(307, b"", {"Location": "/v1/chat/completions"})], "redirects to"),
        ([failure(500, "no memory")] * 10, "keeps failing (status 500: no memory)"),
    ):
        vision.plan, vision.asked = list(plan), []
        refusal(fill(folder, vision, status=2), words)
        assert len(vision.asked) == len(plan)
    folder.chmod(0o555)
    refusal(fill(folder, vision, status=2), f"{folder} is read-only")
    folder.chmod(0o755)
    assert (len(vision.asked), len(list(folder.iterdir()))) == (10, 12)


def test_the_server_gets_its_own_key_and_no_other(tmp_path, vision):
    folder = bare(tmp_path, 1)
    write_folder(tmp_path / "hf", {"token": b"hf_secret_in_a_file"})
    with contextlib.closing(Vision()) as proxy:
        others = {"HF_TOKEN": "hf_secret", "OPENAI_API_KEY": "sk-secret", "HF_HOME": str(tmp_path / "hf")}
        others |= {"HF_ENDPOINT": f"http://{vision.host}", "http_proxy": proxy.host, "no_proxy": "", "NO_PROXY": ""}
        fill(folder, vision, model="other", env=os.environ | others, status=2)
        assert [headers["Authorization"] for headers in vision.headers] == [None, None]
        vision.plan = [failure(401, "Incorrect key: my-own-key")]
        result = fill(folder, vision, env=os.environ | others | {"GESSO_CAPTION_KEY": "my-own-key\n"}, status=2)
        assert not proxy.headers
    assert "my-own-key" not in refusal(result, "does not take the key")
    assert vision.headers[-1]["Authorization"] == "Bearer my-own-key"
    assert not any("secret" in str(headers) for headers in vision.headers)


def test_ctrl_c_keeps_what_is_written(tmp_path, vision):
    folder = bare(tmp_path, 3)
    waiting, released = threading.Event(), threading.Event()
    vision.plan = [completion("first"), lambda: (waiting.set(), released.wait(), completion("never"))[-1]]
    command = [GESSO, "caption", folder, "--endpoint", vision.host, "--model", "llava:7b"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        try:
            assert waiting.wait(120)
            caption(folder, "--replace", "first", "--with", "mended")  # the dataset is not locked meanwhile
            process.send_signal(signal.SIGINT)
            printed, logged = process.communicate(timeout=120)
        finally:
            released.set()
    assert (process.returncode, printed) == (130, "Wrote 1 caption, and kept 0.\n")
    assert "Run the command again" in logged
    fill(folder, vision)
    assert texts_in(folder) == {"00.txt": b"mended\n", "01.txt": b"caption 3\n", "02.txt": b"caption 4\n"}
