"""The package as a whole: its imports, its wheel and its start-up."""

import ast
import os
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib import metadata

import grimp
import pytest
from support import ROOT, read_result, run_fit

import cli


def test_losses_import_only_torch():
    nodes = [node for file in ROOT.glob("losses/*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"torch", "losses"}


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("fitt", 2)])
def test_help_and_unknown_command_do_not_import_torch(argument, status):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", ROOT / "cli.py", argument], capture_output=True, text=True
    )
    assert process.returncode == status and "torch" not in process.stderr and "audit" in process.stdout + process.stderr


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as raised:
        cli.main([command, "--help"])
    assert raised.value.code == 0 and f"noisyderm {command}" in capsys.readouterr().out


def test_installed_wheel_works_beside_user_losses_module(tmp_path):
    site = tmp_path / "site"
    working_directory = tmp_path / "work"
    install = ["pip", "install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, ROOT]
    subprocess.run([sys.executable, "-m", *install], check=True)
    working_directory.mkdir()
    for name in ("losses.py", "cli.py"):
        (working_directory / name).write_text("raise SystemExit('the user\\'s file was imported')")
    (working_directory / "user_loss.py").write_text(
        "from torch.nn.functional import cross_entropy\ndef loss(a, b): return cross_entropy(a, b)"
    )
    (working_directory / "study.yaml").write_text("{base: exp.yaml, axes: {model.loss: [user_loss.loss]}}")

    def run_installed(*arguments):
        subprocess.run(
            [site / "bin/noisyderm", *arguments],
            cwd=working_directory,
            env={**os.environ, "PYTHONPATH": str(site)},
            check=True,
        )

    run_installed("configs")
    assert {path.relative_to(working_directory) for path in working_directory.glob("configs/**/*.yaml")} == {
        path.relative_to(ROOT) for path in ROOT.glob("configs/**/*.yaml")
    }
    run_installed("sweep", "study.yaml", "--out", "out", "--data.lesions=200", "--trainer.max_epochs=1")
    assert len(list(working_directory.rglob("result.json"))) == 1 and (site / "studies/templates/report.html").exists()


def test_uninstalled_checkout_reports_its_version(isic, tmp_path, monkeypatch):
    def find_other_distribution(name):
        if name == "noisyderm":
            raise metadata.PackageNotFoundError(name)
        return find_distribution(name)

    find_distribution = metadata.Distribution.from_name
    monkeypatch.setattr(metadata.Distribution, "from_name", find_other_distribution)
    version = read_result(run_fit(isic, tmp_path, "--trainer.max_epochs=1"))["versions"]["noisyderm"]
    assert f"## {version}" in (ROOT / "CHANGELOG.md").read_text()


def test_import_opens_no_connection():
    script = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, _: event in ('socket.connect', 'socket.getaddrinfo') and os._exit(7))\n"
        "import datamodules, albumentations"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NO_ALBUMENTATIONS_UPDATE"}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_modules_form_no_import_cycle():
    graph = grimp.build_graph("losses", "noisyderm", "datamodules", "lightning_modules", "studies", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) > 150  # a cycle raises CycleError
