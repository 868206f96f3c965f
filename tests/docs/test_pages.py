"""The docs' links, and the examples in the tutorials, the extending page and the docstrings."""

import doctest
import re
import shutil
from importlib import import_module

import pytest
import torch
from support import PREFIX, ROOT, build_label_table, read_result, run_fit

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def read_example(page, class_name):
    """Return the code block of ``page`` that defines ``class_name``."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if f"class {class_name}(" in block]
    return block


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_example_classes_train(isic, tmp_path, monkeypatch):
    examples = {
        "my_loss": read_example("tutorials.md", "TrimmedLoss"),
        "my_method": read_example("tutorials.md", "Flooding"),
        "my_sampler": read_example("extending.md", "Balanced"),
        "my_noise": read_example("extending.md", "NextClass"),
        "my_data": read_example("extending.md", "NamedFiles"),
    }
    for module_name, source in examples.items():
        (tmp_path / f"{module_name}.py").write_text(source)
    for image, label, patient in build_label_table(isic).to_numpy():
        shutil.copy(isic / f"{PREFIX}Training_Input/{image}.jpg", tmp_path / f"{patient}_{label}_{image[-1]}.jpg")
    monkeypatch.chdir(tmp_path)
    options = [
        "--data=my_data.NamedFiles",
        "--data.noise=my_noise.NextClass",
        "--data.noise.rate=0.2",
        "--data.sampler=my_sampler.Balanced",
        "--data.join_copies=false",  # so that the groups are those of read_rows
        "--model=my_method.Flooding",
        "--model.loss=my_loss.TrimmedLoss",
    ]
    result = read_result(run_fit(tmp_path, tmp_path / "runs", *options))
    assert result["loss"] == "Flooding(TrimmedLoss)"
    assert result["noise"]["name"] == "nextclass 0.2"
    assert result["data"]["groups"] == 140
    assert 0.1 < result["noise"]["realised_rate"] < 0.3


def test_example_loss_trims_after_warmup():
    names = {}
    exec(read_example("tutorials.md", "TrimmedLoss"), names)
    loss = names["TrimmedLoss"]()
    logits = torch.tensor([[9.0, 0], [9, 0], [0, 9]])
    target = torch.zeros(3, dtype=int)
    assert [loss(logits, target, epoch).item() for epoch in (0, 3)] == pytest.approx([3, 0], abs=1e-3)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert page.read_text().startswith("# ")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), (path, anchor)


def test_architecture_page_names_existing_code():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([\w/]+\.py)`", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
    for name, path in re.findall(r"`(\w+)` in `([\w/]+\.py)`", text):
        assert re.search(rf"^(def |class )?{name}\b", (ROOT / path).read_text(), re.MULTILINE), (name, path)


def test_docstring_examples_run():
    files = [file for package in ("losses", "lightning_modules") for file in ROOT.glob(f"{package}/*.py")]
    modules = [import_module(f"{file.parent.name}.{file.stem}") for file in files if ">>>" in file.read_text()]
    assert len(modules) >= 4
    namespace = {"torch": torch}  # an example may use torch although its module imports only Tensor
    assert [module.__name__ for module in modules if doctest.testmod(module, extraglobs=namespace).failed] == []
