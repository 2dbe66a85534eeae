import functools
import os

import pytest
from axes import left_out
from support import TEST_PLUGINS, Project, call

pytest.register_assert_rewrite("parity", "tasks")


@pytest.hookimpl(tryfirst=True)  # before -k, which then picks among the same cases as a whole run has
def pytest_collection_modifyitems(config, items):
    if not os.environ.get("GESSO_MATRIX"):
        others = left_out(items)
        config.hook.pytest_deselected(items=[item for item in items if item in others])
        items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def no_user_plugins(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "xdg-data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg-cache"))
    monkeypatch.delenv("GESSO_PLUGIN_PATH", raising=False)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)  # an imported config may name a project


@pytest.fixture(autouse=True)
def no_fallback(request, monkeypatch):
    """A kernel that is dropped or declines, or a capture that is given up, ends the program with status 1."""
    if not request.node.get_closest_marker("falls_back"):
        monkeypatch.setenv("GESSO_NO_FALLBACK", "1")


@pytest.fixture
def project(tmp_path):
    """The miniature model and six photographs."""
    return Project(tmp_path)


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """Gives a small random model of a release, and makes each one once."""
    from tools.standin import sizes
    from tools.standin.releases import write_standin

    @functools.cache
    def folder_of(release, size="TINY"):
        return write_standin(tmp_path_factory.mktemp("standin") / release, release, getattr(sizes, size))

    return folder_of


@pytest.fixture
def server(project, monkeypatch):
    """Serves the project's folder, which holds the model too."""
    from tools.page import Server

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.own_model()
    server = Server(project.folder, "--plugin-dir", TEST_PLUGINS, "--allow-host", "proxy.test")
    yield server
    server.close()
    for status in project.folder.glob("runs/*/status.json"):
        status.with_name("stop-now").touch()
        call("flock", "--timeout=120", status.with_name(".lock"), "true")  # it must end before its folder is deleted
