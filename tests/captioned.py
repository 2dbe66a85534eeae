"""Small folders of images and captions, for the tests that change captions."""

from PIL import Image
from support import call, files_in

from tools.programs import GESSO

HISTORY = ".gesso-undo"


def write_folder(folder, files):
    """A name with None is an image, and the others have these bytes."""
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if contents is None:
            Image.new("RGB", (64, 64), "teal").save(folder / name)
        else:
            (folder / name).write_bytes(contents)
    return folder


def texts_in(folder):
    """All but the images and the history."""
    files = files_in(folder).items()
    return {name: data for name, data in files if not name.endswith((".png", ".jpg")) and HISTORY not in name}


def caption(folder, *words, **options):
    return call(GESSO, "caption", folder, *words, **{"cwd": folder.parent} | options)
