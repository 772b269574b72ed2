"""Runs the other versions of E2B's SDKs, and installs the package in sdk/python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TOOLS = Path(os.environ["SDK_TOOLS"])
PACKAGE = HERE / "../../sdk/python"


def python(*arguments, path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([sys.executable, *arguments], env=environment, check=True)


def test_the_oldest_python_sdk():
    path = [TOOLS / "oldest", PACKAGE / "src"]
    python("-c", "import importlib.metadata as m; assert m.version('e2b') == '2.31.0'", path=path)
    python("-m", "pytest", HERE / "test_e2b.py", f"{HERE}/test_verbs.py::test_the_async_verbs", path=path)


def test_the_javascript_sdk():
    environment = os.environ | {"NODE_PATH": str(TOOLS / "node_modules")}
    subprocess.run(["node", "--test", HERE / "e2b.test.cjs"], env=environment, check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_package_installs(source, tmp_path):
    def pip(command, *arguments):
        python("-m", "pip", command, "--no-deps", "--no-build-isolation", *arguments, path=[TOOLS / "current"])

    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, PACKAGE)
        [requirement] = tmp_path.glob("*.whl")
    else:
        shutil.copytree(PACKAGE, tmp_path / "sdk/python")
        commit = "git init -q; git add sdk; git -c user.name=test -c user.email=test@example.org commit -qm test"
        subprocess.run(["sh", "-ec", commit], cwd=tmp_path, check=True)
        requirement = f"git+file://{tmp_path}#subdirectory=sdk/python"
    pip("install", "--target", tmp_path / "site", requirement)
    assert (tmp_path / "site/smolder/py.typed").exists()
    python("-c", "from smolder.langgraph import with_sandbox", path=[tmp_path / "site", TOOLS / "current"])
