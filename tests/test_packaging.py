"""The package as users get it: outside the checkout, with only the dependencies it declares."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from optional import require, require_program
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from processes import posix_only

pytestmark = posix_only

ROOT = Path(__file__).parents[1]


def execute(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    if "Retrying" in done.stderr and done.returncode and not os.environ.get("CI"):
        pytest.skip("pip cannot reach its index")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of what the package is built from, uncommitted changes included."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", folder / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built by way of a source distribution, as a release would be."""
    require("build")
    require("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    execute(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def git_url(source):
    git = (require_program("git"), "-C", source)
    settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
    # In a git hook, the inherited variables would point at the real repository.
    clean = {"PATH": os.environ["PATH"]}
    execute(*git, "init", env=clean)
    execute(*git, "add", ".", env=clean)
    options = [word for setting in settings for word in ("-c", setting)]
    execute(*git, *options, "commit", "--message", "Test", env=clean)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The `bin` folder of an empty environment."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    return folder / "bin"


def test_the_wheel_is_pure_typed_and_licensed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        (licence,) = (name for name in names if name.endswith(".dist-info/licenses/LICENSE"))
        assert b"Apache License" in archive.read(licence)
    package = {name for name in names if ".dist-info/" not in name}
    files = (path for path in ROOT.glob("src/**/*.*") if "__pycache__" not in path.parts)
    assert package == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert "anyattn/py.typed" in package


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_installed_package_runs_with_no_compiler(origin, programs, request, tmp_path):
    pip = (sys.executable, "-m", "pip", "--python", programs / "python")
    execute(*pip, "install", "--no-compile", request.getfixturevalue(origin))
    bare = {"env": {"PATH": str(programs), "HOME": str(tmp_path)}, "cwd": tmp_path}
    try:
        report = execute("anyattn", "run", "--check", **bare)
        info = execute("anyattn", "info", **bare)
    finally:
        execute(*pip, "uninstall", "--yes", "anyattn")
    assert "against float64: ok" in report
    assert str(tmp_path) in info
    assert "none installed" in info


def test_the_lock_file_pins_every_dependency():
    """A constraints file is silent about a package that it lacks."""
    lines = (ROOT / "constraints-dev.txt").read_text(encoding="utf-8").splitlines()
    pinned = {Requirement(line).name for line in lines if not line.startswith("#")}
    needed = {canonicalize_name(Requirement(it).name) for it in metadata.requires("anyattn")}
    assert needed - pinned - {"anyattn"} == {"torch", "triton"}, "run `make lock`"
