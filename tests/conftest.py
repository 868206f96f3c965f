import os
import tempfile

import pytest
from hypothesis import settings

# Before anything reads them: no test may touch the user's cache or account, or the network.
_HOME = tempfile.TemporaryDirectory()
for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_"))]:
    del os.environ[name]
os.environ.update(
    NOISYDERM_CACHE=_HOME.name + "/cache",
    NETRC=_HOME.name + "/netrc",
    WANDB_CONFIG_DIR=_HOME.name,
    WANDB_CACHE_DIR=_HOME.name,
    WANDB_DATA_DIR=_HOME.name,
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_MODE="disabled",
    HF_HUB_OFFLINE="1",
    HF_HOME=_HOME.name + "/hub",
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
)

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
pytest.register_assert_rewrite("support")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Turn a skipped test into a failure in CI, which installs every tool."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True)
def reset_process_state():
    """Undo an earlier command's seed, and its flushing of denormals, which Hypothesis rejects."""
    import torch

    os.environ.pop("PL_GLOBAL_SEED", None)
    torch.set_flush_denormal(False)


@pytest.fixture(scope="session")
def isic(tmp_path_factory):
    from support import write_isic

    return write_isic(tmp_path_factory.mktemp("isic"))


@pytest.fixture(scope="session")
def run(isic, tmp_path_factory):
    """A finished run with noise, SR and a real offline W&B log. Tests only read it."""
    from support import NOISE, SR, run_fit

    return run_fit(isic, tmp_path_factory.mktemp("run"), *NOISE, *SR, "--trainer.max_epochs=4", wandb=True)


@pytest.fixture(scope="session")
def frozen_run(isic, tmp_path_factory):
    from support import FROZEN, NOISE, run_fit

    return run_fit(isic, tmp_path_factory.mktemp("frozen"), *FROZEN, *NOISE)


@pytest.fixture
def page():
    """A Chromium page. The test fails on a console error, a dialog or a request to any server."""
    import shutil

    from playwright.sync_api import sync_playwright

    browser_path = os.environ.get("CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if not browser_path:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=browser_path, args=["--disable-background-networking"])
        tab = browser.new_context().new_page()
        tab.set_default_timeout(15_000)
        tab.on("console", lambda message: message.type == "error" and errors.append(message.text))
        tab.on("pageerror", errors.append)
        tab.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda request: request.url.startswith("http") and errors.append(request.url))
        yield tab
        browser.close()
    assert errors == []
