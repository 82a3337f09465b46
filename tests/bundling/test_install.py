"""What an installation looks like from outside. .ci/run also installs a real wheel."""

import http.server
import importlib.metadata
import logging
import os
import platform
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import chainer
import cvargparse
import pytest

import cvfinetune
from bundling.installer import index_settings, installable

BUNDLE = Path(chainer.__file__).parents[1]


def python(code, cwd, *flags, path=()):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, path))}
    command = [sys.executable, *flags, "-c", code]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=True
    )


def test_importing_the_package_is_light_and_silent(tmp_path):
    run = python("import sys, cvfinetune; print({'chainer', 'numpy'} & {*sys.modules})", tmp_path)
    assert (run.stdout, run.stderr) == ("set()\n", "")


def test_an_unknown_attribute_is_an_attribute_error():
    with pytest.raises(AttributeError, match="decelerate"):
        _ = cvfinetune.decelerate


def test_the_bundle_is_found_where_pth_files_are_not_read(tmp_path):
    target = tmp_path / "target"
    shutil.copytree(Path(cvfinetune.__file__).parent, target / "cvfinetune")
    (target / BUNDLE.name / "chainer").mkdir(parents=True)
    (target / BUNDLE.name / "chainer/__init__.py").write_text("print('bundled')")
    run = python("import cvfinetune, chainer", tmp_path, "-S", path=[target])
    assert (run.stdout, run.stderr) == ("bundled\n", "")


@pytest.mark.parametrize("imports", ["chainer, cvfinetune", "cvfinetune, chainer"])
def test_a_foreign_chainer_is_named(tmp_path, imports):
    foreign = tmp_path / "site" / "chainer"
    foreign.mkdir(parents=True)
    (foreign / "__init__.py").touch()
    message = python(f"import {imports}", tmp_path, path=[foreign.parent]).stderr
    assert str(foreign) in message
    assert "pip uninstall chainer" in message


def test_companions_of_the_old_release_are_named(tmp_path):
    for name in ("cvmodelz", "chainer_addons"):
        (tmp_path / f"site/{name}-0.4.0.dist-info").mkdir(parents=True)
        (tmp_path / f"site/{name}-0.4.0.dist-info/METADATA").write_text(f"Name: {name}\n")
    message = python("import cvfinetune", tmp_path, path=[tmp_path / "site"]).stderr
    assert "`pip uninstall cvmodelz chainer_addons`" in message


def test_the_bundle_has_licences_and_no_metadata():
    assert "Preferred Networks" in (BUNDLE / "LICENSE.chainer").read_text()
    assert "MIT" in (BUNDLE / "LICENSE.chainercv2").read_text(encoding="utf-8")
    assert "cvargparse" in (BUNDLE / "NOTICE.txt").read_text(encoding="utf-8")
    assert list(importlib.metadata.distributions(path=[str(BUNDLE)])) == []


def test_cvargparse_parses_and_leaves_no_log_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "root", logging.RootLogger(logging.WARNING))

    class Colour(cvargparse.utils.BaseChoiceType):
        RED = 1
        BLUE = 2
        Default = RED

    @cvargparse.cvdataclass
    class Sizes:
        width: int = 1

    parser = cvargparse.GPUParser(cvargparse.ArgFactory([Colour.as_arg("colour")]).epochs())
    parser.add_args(Sizes)
    args = parser.parse_args(["-g0", "-e", "2", "--colour", "blue", "--width", "5"])
    assert (args.gpu, args.epochs, Colour.get(args.colour), args.width) == ([0], 2, Colour.BLUE, 5)

    modes = cvargparse.ModeParserFactory()
    modes.add_mode("train").add_args([cvargparse.Arg.flag("--fast")])
    assert modes.parse_args(["train", "--fast"]).fast
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a command line")
def test_the_build_looks_where_the_installer_was_told_to(tmp_path, monkeypatch):
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    waits = [sys.executable, "-c", "print(flush=True); input()"]
    flags = ["wheel", "--no-index", "-f", "my wheels", "--find-links=/opt/more", "-w", "dist", "."]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*waits, *flags], cwd=tmp_path, **pipes) as installer:
        installer.stdout.readline()
        settings = index_settings(installer.pid)
        installer.communicate(b"\n")
    links = f"{tmp_path.resolve().as_uri()}/my%20wheels file:///opt/more"
    assert settings == {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": links}


BACKEND = """
from bundling.command import _pip

def build_wheel(*args, **kwargs):
    _pip("download", "releases.txt")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a command line")
@pytest.mark.parametrize("offline", [True, False])
def test_a_build_asks_no_index_if_pip_was_told_not_to(tmp_path, offline):
    """A real pip runs the build's first download, which finds nothing either way."""
    pytest.importorskip("pip")
    asked = []

    class Index(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    (tmp_path / "backend.py").write_text(BACKEND)
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    pip = [sys.executable, "-m", "pip", "wheel", ".", "--no-build-isolation"]
    pip += ["--disable-pip-version-check", *["--no-index", "--find-links", "."] * offline]
    with http.server.HTTPServer(("127.0.0.1", 0), Index) as index:
        threading.Thread(target=index.serve_forever, args=[0.01], daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("PIP_")} | {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"http://127.0.0.1:{index.server_port}/",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "no_proxy": "127.0.0.1",
        }
        result = subprocess.run(
            pip, check=False, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        index.shutdown()
    assert "No matching distribution found for chainer==" in result.stderr
    assert asked == ([] if offline else ["/chainer/"])


@pytest.mark.parametrize(("libc", "kept"), [("glibc", 2), ("musl", 1), ("", 1)])
def test_onednn_is_required_only_beside_glibc(monkeypatch, libc, kept):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "libc_ver", lambda: (libc, ""))
    requirements = ["numpy>=2", "onednn-cpu-gomp==2023.2.0"]
    assert installable(requirements) == requirements[:kept]
