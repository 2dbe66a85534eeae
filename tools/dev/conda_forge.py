"""Takes from conda-forge what a distribution lacks, or has only in too old a version."""

import hashlib
import shutil
from pathlib import Path

from tools.dev.shell import HOME, DevError, download, run, say

MICROMAMBA = "https://github.com/mamba-org/micromamba-releases/releases/download/1.5.7-0/micromamba-linux-64"
MICROMAMBA_SHA256 = "07fdfa75b1b66f8ee515cdc2cd4c51179f7d19ca12ddc399d0484f93c032218d"


def micromamba() -> Path:
    program = Path(shutil.which("micromamba") or HOME / "micromamba")
    if not program.exists():
        try:
            contents = download(MICROMAMBA)
        except OSError as error:
            raise DevError(f"Cannot download {MICROMAMBA} ({error}). Put a micromamba on your PATH.") from error
        if hashlib.sha256(contents).hexdigest() != MICROMAMBA_SHA256:
            raise DevError("The download of micromamba is damaged. Try again.")
        draft = program.with_suffix(".new")
        draft.write_bytes(contents)
        draft.chmod(0o755)
        draft.rename(program)
    return program


def install(name: str, version: str) -> Path:
    """Each package gets a folder of its own, so that what it depends on never hides the system's libraries."""
    folder = HOME / "conda-forge" / f"{name}-{version}"
    stamp = folder / "installed.txt"
    if not stamp.exists():
        say(f"Installing {name} {version} from conda-forge into {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        places = ["--root-prefix", str(folder.parent / "cache"), "--prefix", str(folder)]
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(micromamba(), "create", "--yes", "--quiet", *places, *channel, f"{name}={version}")
        stamp.touch()
    return folder
