BIN := .venv/bin
# uv finds or downloads the interpreter in .python-version. If uv is not on PATH, it is installed into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
# uv compiles no bytecode when it installs. Unless Python caches it, each process spends 15 s on compiling torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint unit

demo: .venv/.installed
	$(BIN)/python cli.py fit --config exp.yaml

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --quiet

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

unit: .venv/.installed-test
	$(BIN)/pytest tests/unit --numprocesses 2 --quiet

# Outside the checkout, where pyenv would not require the version in .python-version.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --quiet uv

.venv/.created: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv
	touch $@

.venv/.installed: pyproject.toml .venv/.created
	$(UV) pip install --quiet --python .venv --editable .
	touch $@

.venv/.installed-test: pyproject.toml .venv/.created
	$(UV) pip install --quiet --python .venv --editable '.[test]'
	touch $@ .venv/.installed
