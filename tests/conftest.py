import pytest
from support import Project


@pytest.fixture(autouse=True)
def no_user_plugins(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "xdg-data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg-cache"))
    monkeypatch.delenv("GESSO_PLUGIN_PATH", raising=False)


@pytest.fixture
def project(tmp_path):
    """The miniature model and six photographs."""
    return Project(tmp_path)


@pytest.fixture(scope="session")
def standins(tmp_path_factory):
    """A tiny random model of each release."""
    from tools.standin import write_flux1

    folder = tmp_path_factory.mktemp("standins")
    return {release: write_flux1(folder / release, release=release) for release in ("flux1-dev", "flux1-schnell")}
