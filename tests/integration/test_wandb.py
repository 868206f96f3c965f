"""What W&B is sent, read back from offline files, and what happens when it fails."""

import json
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import timm
import yaml
from safetensors.torch import save_file
from support import (
    ROOT,
    build_fit_arguments,
    find_only_run,
    read_history,
    read_result,
    read_wandb_records,
    read_wandb_values,
    run_fit,
    start_cli,
    wait_for_exit,
)

from studies.report.comparison import build_comparison
from studies.report.dashboard import build_workspace
from studies.runs.wandb_log import RunLogger


def test_run_logs_offline_without_login(run):
    config, history, _ = read_wandb_values(run)
    keys = {"loss": "SparseRegularization(FocalLoss)", "noise_type": "symmetric", "noise_rate": 0.3, "seed": 0}
    assert {key: config[key] for key in keys} == keys
    for key in ("val/accuracy", "loss/lambda", "train/memorised"):
        logged = {row["epoch"]: row[key] for row in history if key in row}
        assert logged == pytest.approx(read_history(run)[key].to_dict())
    (final,) = [row["test/last/accuracy"] for row in history if "test/last/accuracy" in row]
    assert final == read_result(run)["test"]["last"]["accuracy"]
    assert "seed_everything" in yaml.safe_load((run / "config.yaml").read_text())  # not overwritten by W&B


@pytest.fixture(scope="module")
def agent_run(isic, tmp_path_factory):
    """Run fit as `wandb agent` starts it, in a git checkout, with local weights."""
    checkout = tmp_path_factory.mktemp("secret-clinic")
    for command in (
        "init",
        "remote add origin git@example.org:secret/remote.git",
        "-c user.name=a -c user.email=a@example.org commit --allow-empty -m a",
    ):
        subprocess.run(["git", *command.split()], cwd=checkout, check=True, capture_output=True)
    save_file(timm.create_model("test_resnet").state_dict(), checkout / "model.safetensors")
    (checkout / "parameters.yaml").write_text(yaml.safe_dump({"wandb_version": 1, "model.loss.q": {"value": 0.5}}))
    options = [f"--model.pretrained={checkout}/model.safetensors", "--model.loss=losses.GCELoss", "--model.loss.q=0.5"]
    agent = {
        "WANDB_SWEEP_ID": "sweep123",
        "WANDB_RUN_ID": "agents-id",
        "WANDB_SWEEP_PARAM_PATH": checkout / "parameters.yaml",
    }
    output = wait_for_exit(
        start_cli(*build_fit_arguments(isic, checkout / "runs", *options), cwd=checkout, WANDB_MODE=None, **agent)
    )
    assert "WARNING" not in output
    return find_only_run(checkout / "runs")


def test_log_omits_paths_host_remote_and_image_names(isic, agent_run):
    records = list(read_wandb_records(agent_run))
    for record in records:
        for entry in record.artifact.manifest.contents:
            entry.ClearField("local_path")  # where the client finds the table; it stays here
    sent = "".join(map(str, records))
    assert "GCELoss" in sent and not [record.run.host for record in records if record.run.host]
    for private in ("secret", "example.org", str(isic), str(ROOT), "ISIC_0", f'"{socket.gethostname()}"'):
        assert private not in sent
    assert {path.name for path in agent_run.glob("wandb/offline-run-*/files/*")} <= {"media"}


def test_dashboard_filter_uses_agent_run_id(agent_run):
    (identifier,) = {record.run.run_id for record in read_wandb_records(agent_run) if record.run.run_id}
    workspace = build_workspace(build_comparison(agent_run), "team", "project")
    assert identifier == "agents-id" and identifier in workspace.runset_settings.filters


def test_connection_error_after_training_keeps_result(isic, tmp_path, monkeypatch, capsys):
    def raise_connection_error(*_):  # as the client does when the server has gone
        raise ConnectionError("server gone")

    monkeypatch.setattr(RunLogger, "log_table", raise_connection_error)
    assert read_result(run_fit(isic, tmp_path))["epochs"] == 2 and "server gone" in capsys.readouterr().err


class RunRejectingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        is_rejected = b"upsertBucket" in self.rfile.read(int(self.headers["Content-Length"]))
        self.server.rejection_count += is_rejected
        viewer = {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}
        body = json.dumps({"errors": [{"message": "denied"}]} if is_rejected else {"data": {"viewer": viewer}}).encode()
        self.send_response(403 if is_rejected else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def test_rejected_upload_fails_and_omits_format_1_files(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "run")
    (legacy_directory := run / "wandb/offline-run-20200101_000000-run").mkdir(parents=True)
    (legacy_directory / "run-run.wandb").write_text("names the host")
    with ThreadingHTTPServer(("127.0.0.1", 0), RunRejectingHandler) as server:
        server.rejection_count = 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        account = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_API_KEY": "a" * 40}
        process = start_cli(
            "dashboard", run, "--upload", "--entity=team", WANDB_MODE=None, WANDB_ERROR_REPORTING="false", **account
        )
        output = process.communicate(timeout=120)[0]
        server.shutdown()
    assert process.returncode == 1 and "W&B did not accept these runs" in output
    assert server.rejection_count and legacy_directory.name not in output
    assert [row["epoch"] for row in read_wandb_values(run)[1] if "train/loss" in row] == [0, 1, 2, 3]
