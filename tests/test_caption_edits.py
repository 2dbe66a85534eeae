"""Replacing text in captions, editing them through the server, and undo."""

import csv
import io
import itertools
import json
import os
import signal
from pathlib import Path

from captioned import HISTORY, caption, texts_in, write_folder
from support import disk, refusal

AWKWARD = '<b onclick="x">é</b>, \\n; "猫"\t\x1b[0m|$(id)\nsecond line'


def replace(folder, old, new, *words, **options):
    return caption(folder, "--replace", old, "--with", new, *words, **options)


def with_captions(tmp_path, **captions):
    files = {f"{name}.txt": text.encode() for name, text in captions.items()}
    return write_folder(tmp_path / "set", files | {f"{name}.png": None for name in captions})


def test_each_file_keeps_its_form_and_undo_gives_back_its_bytes(tmp_path):
    forms = {
        "plain.txt": ("a {0}", "utf-8"),
        "marked.txt": ("  a {0}\r\n\r\nthe {0}s\r\n", "utf-8-sig"),
        "wide.TXT": ("a {0}, 猫\r\n", "utf-16"),
        "unmarked.txt": ("a {0}\n", "utf-16-be"),
        "sub/legacy.caption": ("a {0} in a café\n", "cp1252"),
        "shared.txt": ("one {0}\n", "utf-8"),
        "metadata.csv": (
            'My cat table\r\nfile_name;text;note\r\nrow.png;"a {0}; ""b""";"cat\nnote"\r\ngone.png;cat;\r\n',
            "utf-8-sig",
        ),
        "sub/metadata.jsonl": (
            '{{"cat":1.10, "x": {{"text": "cat,}}"}}, "text" : "a {0}", "file_name": "cat.png"}}\n\n'
            '{{"file_name": "list.png", "text": ["a {0}","b"], "id": 123456789012345678901234567890}}',
            "utf-8",
        ),
        "plain.caption": ("a cat that the .txt hides", "utf-8"),
        "notes.txt": ("a cat without an image", "utf-8"),
    }
    images = ["plain", "marked", "Wide", "unmarked", "sub/legacy", "shared", "link", "row", "sub/cat", "sub/list"]

    def written(word):
        return {name: text.format(word).encode(encoding) for name, (text, encoding) in forms.items()}

    folder = write_folder(tmp_path / "set", written("cat") | {f"{name}.png": None for name in images})
    write_folder(folder, {"shared.jpg": None})
    (folder / "link.txt").symlink_to("shared.txt")
    (folder / "plain.txt").chmod(0o640)
    before = texts_in(folder)
    refusal(replace(folder, "cat", "x", status=2), "Nothing was replaced", "legacy.caption", "captions.encoding")
    assert texts_in(folder) == before

    config = tmp_path / "other.toml"
    config.write_text('[[data]]\npath = "set"\ncaptions.encoding = "cp1252"')
    assert replace(config, "cat", "big cät").stdout == 'Replaced "cat" with "big cät" in 11 captions.\n'
    assert texts_in(folder) == written("big cät") | {"link.txt": "one big cät\n".encode()}
    assert ((folder / "link.txt").is_symlink(), (folder / "plain.txt").stat().st_mode & 0o777) == (True, 0o640)
    replace(config, "café", "喫茶店")
    assert (folder / "sub/legacy.caption").read_text() == "a big cät in a 喫茶店\n"

    moved = folder.rename(tmp_path / "moved")
    caption(moved, "--undo")
    assert caption(moved, "--undo").stdout == 'Undid replacing "cat" with "big cät", in 8 files.\n'
    assert texts_in(moved) == before
    refusal(caption(moved, "--undo", status=2), "no change to undo")


def test_undo_overwrites_no_later_change(tmp_path):
    folder = with_captions(tmp_path, a="a red cat", b="a red dog", c="a red hen")
    replace(folder, "red ", "")
    assert replace(folder, "Cat", "x").stdout == 'No caption has "Cat".\n'
    (folder / "b.txt").write_text("my dog")
    (folder / "c.txt").unlink()
    refusal(caption(folder, "--undo", status=2), "would overwrite", folder / "b.txt", "Move those files away")
    assert texts_in(folder) == {"a.txt": b"a cat", "b.txt": b"my dog"}
    (folder / "b.txt").rename(tmp_path / "b.txt")
    assert "Passed over 2 files" in caption(folder, "--undo").stdout
    assert texts_in(folder) == {"a.txt": b"a red cat"}


def test_what_should_not_be_written_is_refused_whole(tmp_path):
    folder = with_captions(tmp_path, a="a cat", b="a cat")
    before = texts_in(folder)
    for path in (folder, folder / "b.txt"):
        path.chmod(0o555)
        refusal(replace(folder, "cat", "dog", status=2), f"{path} is read-only")
        path.chmod(0o755)
    refusal(replace(folder, "cat", "x" * 32767, status=2), "longer than 32 KiB")
    (folder / "b.txt").rename(tmp_path / "0a1b2c")
    (folder / "b.txt").symlink_to(tmp_path / "0a1b2c")
    refusal(replace(folder, "cat", "dog", status=2), "is a link to", "cp -rL")
    assert texts_in(folder) == before

    record = b"change 1\nx\nfile 9\n../0a1b2c\nbefore 1\nx\nafter 5\na cat\n"
    for contents, words in ((record, "outside the dataset"), (record[:-3], "is damaged")):
        write_folder(folder, {f"{HISTORY}/1.done": contents})
        refusal(caption(folder, "--undo", status=2), words)
    assert texts_in(folder) == before


def test_a_full_disk_changes_nothing(tmp_path):
    folder = with_captions(tmp_path, a="a cat", **{"sub/b": "a cat"})
    before = texts_in(folder)
    for full in (HISTORY, "sub"):
        environment = os.environ | disk(folder / full, full=folder)
        refusal(replace(folder, "cat", "dog", env=environment, status=2), "No space left")
        assert (texts_in(folder), list(folder.glob(f"{HISTORY}/*"))) == (before, [])
    replace(folder, "cat", "dog")
    refusal(caption(folder, "--undo", env=environment, status=2), "No space left")
    assert set(texts_in(folder).values()) == {b"a dog"}
    caption(folder, "--undo")
    assert texts_in(folder) == before


def test_a_kill_at_any_rename_loses_nothing(tmp_path):
    """Running it again must not replace twice, and a kill in an undo is mended by the next."""
    folder = with_captions(tmp_path, a="a cat", b="a cat")
    before = texts_in(folder)
    seen = set()
    for moment in itertools.count(1):
        killing = {"env": os.environ | disk(folder, kill=str(moment)), "status": (0, -signal.SIGKILL)}
        if replace(folder, "cat", "big cat", **killing).returncode == 0:
            break
        seen.add(tuple((folder / name).read_text() for name in before))
        replace(folder, "cat", "big cat")
        assert texts_in(folder) == dict.fromkeys(before, b"a big cat")
        if caption(folder, "--undo", **killing).returncode != 0:
            caption(folder, "--undo")
        assert texts_in(folder) == before
    assert {text for texts in seen for text in texts} == {"a cat", "a big cat"}
    assert len(seen) == 3


class Editor:
    def __init__(self, server, *data):
        self.server, self.settings = server, {"model": {"path": "model"}, "data": [*data]}

    def view(self):
        status, view = self.server.request("/api/dataset", self.settings)
        assert status == 200, view
        return view | {"pictures": {Path(one["path"]).name: one for one in view["pictures"]}}

    def change(self, action, status=200, **request):
        got, answer = self.server.request(f"/api/captions/{action}", {"settings": self.settings} | request)
        assert got == status, answer
        return answer

    def edit(self, picture, text, status=200):
        asked = {"dataset": picture["dataset"], "path": picture["path"], "was": picture["stored"], "text": text}
        return self.change("edit", status, **asked)


def test_an_edit_goes_where_the_caption_is_stored(project, server):
    files = {
        "file.txt": b"a cat\r\n",
        "metadata.csv": b"file_name,text,note\nrow.png,a cat,kept\nshort.png\n",
        "captions.jsonl": b'{"file_name": "line.png", "caption": "a cat", "seed": 1}\n',
    }
    images = ["file.png", "row.png", "short.png", "line.png", "bare.png", "bare.jpg"]
    folder = write_folder(project.folder / "set", files | dict.fromkeys(images))
    editor = Editor(server, {"path": "set", "trigger": "sks"})
    pictures = editor.view()["pictures"]
    assert (pictures["file.png"]["stored"], pictures["file.png"]["caption"]) == ("a cat", "sks, a cat")
    for name in images[:-1]:
        answer = editor.edit(pictures[name], AWKWARD)
    assert [Path(one["path"]).name for one in answer["pictures"]] == ["bare.jpg", "bare.png"]

    view = editor.view()
    assert ({one["stored"] for one in view["pictures"].values()}, view["excluded"]) == ({AWKWARD}, [])
    now = {name: data.decode() for name, data in texts_in(folder).items()}
    assert (now["file.txt"], now["bare.txt"]) == (f"{AWKWARD}\n".replace("\n", "\r\n"), f"{AWKWARD}\n")
    assert list(csv.reader(io.StringIO(now["metadata.csv"])))[1:] == [
        ["row.png", AWKWARD, "kept"],
        ["short.png", AWKWARD],
    ]
    assert json.loads(now["captions.jsonl"]) == {"file_name": "line.png", "caption": AWKWARD, "seed": 1}

    editor.edit(pictures["file.png"], "from an older window", 409)
    assert "zero character" in editor.edit(view["pictures"]["file.png"], "a\0b", 400)["error"]
    caption(folder, "--undo")
    editor.change("undo", 409, id=view["undo"]["id"])
    last = editor.view()["undo"]
    assert last["what"] == "the edit of line.png's caption"
    while last:
        last = editor.change("undo", id=last["id"])["undo"]
    assert texts_in(folder) == files


def test_a_replacement_in_several_datasets_is_one_change(project, server):
    files = {"one/a.txt": b"a cat", "two/b.tags": b"a cat", "two/deep/c.tags": b"a cat"}
    folder = write_folder(project.folder / "all", files | dict.fromkeys(["one/a.png", "two/b.png", "two/deep/c.png"]))
    second = {"path": "all/two", "subfolders": False, "captions": {"extension": "tags"}}
    editor = Editor(server, {"path": "all/one"}, second, {"path": "all/one", "resolution": 32})
    answer = editor.change("replace", old="cat", new="big cat")
    assert texts_in(folder) == files | {"one/a.txt": b"a big cat", "two/b.tags": b"a big cat"}
    assert editor.change("undo", id=answer["undo"]["id"])["undo"] is None
    assert texts_in(folder) == files


def test_edits_that_would_confuse_captions_are_refused(project, server):
    files = {"a.txt": b"one", "metadata.csv": b"file_name,text\na.png,two\nb.jpg,three\n"}
    folder = write_folder(project.folder / "set", files | dict.fromkeys(["a.png", "b.png", "b.jpg"]))
    editor = Editor(server, {"path": "set", "captions": {"lines": "alternatives"}})
    pictures = editor.view()["pictures"]
    assert "is put together from 2" in editor.edit(pictures["a.png"], "new", 400)["error"]
    assert "second caption of b.jpg" in editor.edit(pictures["b.png"], "new", 400)["error"]
    assert texts_in(folder) == files


def test_edits_stay_inside_the_roots_and_behind_the_token(project, server, tmp_path_factory):
    outside = with_captions(tmp_path_factory.mktemp("outside"), a="a cat")
    folder = with_captions(project.folder, a="a cat")
    write_folder(folder, {"gesso.png": None})
    editor = Editor(server, {"path": "set"})
    pictures = editor.view()["pictures"]
    request = {"settings": editor.settings, "old": "cat", "new": "dog"}
    for action in ("edit", "replace", "undo"):
        assert server.request(f"/api/captions/{action}", request, {"Authorization": ""})[0] == 401
        editor.change(action, 400)
    for path in (outside / "a.png", folder / "../photos/coffee.png"):
        editor.edit(pictures["a.png"] | {"path": str(path)}, "a dog", 400)
    Editor(server, {"path": str(outside)}).change("replace", 403, old="cat", new="dog")
    Editor(server, {"path": "set", "captions": {"extension": "toml"}}).edit(pictures["gesso.png"], "version = 1", 403)

    for link, target in ((HISTORY, outside), ("sub", outside), ("gesso.txt", outside / "a.txt")):
        (folder / link).symlink_to(target)
        editor.change("replace", 403, old="cat", new="dog")
        (folder / link).unlink()
    (folder / "gesso.txt").symlink_to(outside / "new.txt")
    editor.edit(pictures["gesso.png"], "a dog", 400)
    (folder / "gesso.txt").unlink()
    assert texts_in(outside) == texts_in(folder) == {"a.txt": b"a cat"}
    assert sorted(file.name for file in outside.iterdir()) == ["a.png", "a.txt"]
