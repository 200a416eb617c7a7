import io
import json
import os
import pty
import shutil
import socket
import subprocess
import sys
from contextlib import redirect_stdout

import pytest
import safetensors.torch
import torch

import shardfmt as sf
from shardfmt.cli import main
from tests.engine.read.test_coded import as_delta, with_every_method
from tests.ranks import run_ranks
from tests.strategies import expected_shard
from tests.tensors import assert_same, random_tensor
from tests.threads import save_states

HOSTILE = "[bold]\x1b]0;title\x07\n\x9b"
WHOLE = random_tensor((16, 4)).nan_to_num()
RULES = {"qkv": sf.Split("tp", 0, (8, 4, 4), unit=1), "out": sf.Split("tp", 1)}


def shardfmt(*arguments, code=0, **options):
    command = [sys.executable, "-X", "importtime", "-m", "shardfmt", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    lines = finished.stderr.splitlines()
    finished.imports = {line.rpartition("|")[2].strip() for line in lines if line.startswith("import time")}
    finished.stderr = "\n".join(line for line in lines if not line.startswith("import time"))
    assert finished.returncode == code and "Traceback" not in finished.stderr, finished.stderr
    return finished


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path, mesh = tmp_path_factory.mktemp("source"), sf.Mesh(tp=2)

    def model(rank):
        return {
            name: sf.Shard(expected_shard(WHOLE, mesh, [rule], rank), mesh.layout((16, 4), rule, rank=rank))
            for name, rule in RULES.items()
        }

    save_states([{"model": model(rank), "step": 3} for rank in range(2)], path)
    return path


def test_inspect(source):
    summary = shardfmt("inspect", source)
    assert "shardfmt 1.0; tp=2; 2 tensors; 512 B" in summary.stdout and "tp: dim 0 as 8+4+4" in summary.stdout
    assert not summary.imports & {"torch", "numpy", "rich"}
    assert json.loads(shardfmt("inspect", source, "--json").stdout) == sf.inspect(source)


def test_the_picture_shows_which_rank_holds_what(source):
    lines = shardfmt("inspect", source, "--tensor", "model").stdout.splitlines()
    bands = [line.replace("|", " ").split() for line in lines if "|" in line]
    fused = [["0:4", "0"], ["4:8", "1"], ["8:10", "0"], ["10:12", "1"], ["12:14", "0"], ["14:16", "1"]]
    assert bands == [*fused, ["0:16", "0", "1"]]


def test_moving_bytes_needs_no_torch(source, tmp_path):
    results = [
        shardfmt("reshard", source, tmp_path / "a", "--mesh", " tp = 4 ", "--max-memory", "2mb", "--json"),
        shardfmt("verify", tmp_path / "a"),
        shardfmt("diff", source, tmp_path / "a"),
        shardfmt("export", tmp_path / "a", tmp_path / "w.safetensors", "--format", "SafeTensors"),
        shardfmt("verify", tmp_path / "w.safetensors"),
        shardfmt("diff", source, tmp_path / "w.safetensors", "--json", code=1),
    ]
    assert not any("torch" in result.imports for result in results)
    assert json.loads(results[0].stdout)["tensors"] == 2 and sf.open(tmp_path / "a").metadata.tp == 4
    assert "every checksum holds" in results[1].stdout and "no checksums" in results[4].stdout
    assert json.loads(results[5].stdout)["only_in_first"] == ["step"]
    assert_same(safetensors.torch.load_file(tmp_path / "w.safetensors")["qkv"], WHOLE)


def test_average(tmp_path):
    for name, value in (("a", 1.0), ("b", 5.0)):
        sf.save({"model": {"w": torch.full((2,), value)}}, tmp_path / name)
    shardfmt("average", tmp_path / "a", tmp_path / "b", "--output", tmp_path / "c", "--weights", "3, 1")
    assert sf.open(tmp_path / "c").read("model/w").tolist() == [2, 2]


def test_mistakes_get_a_message_and_an_exit_code(source, tmp_path):
    sf.save({"w": torch.ones(1)}, tmp_path / "taken")
    next(tmp_path.rglob("*.safetensors")).unlink()
    cases = [
        (["reshard", source, tmp_path / "x", "--tp", "3"], 2, "is uneven"),
        (["reshard", source, tmp_path / "x", "--mesh", "tp"], 2, "AXIS=N"),
        (["reshard", source], 2, "required: DST"),
        (["average", source, "--output", tmp_path / "x", "--weights", "a"], 2, "takes numbers"),
        (["inspect", tmp_path / "nothing"], 3, "holds no checkpoint"),
        (["inspect", source, "--tensor", "qkv"], 3, "did you mean model/qkv?"),
        (["verify", tmp_path / "taken"], 4, "is damaged: it is missing"),
        (["reshard", source, tmp_path / "taken"], 7, "already holds"),
    ]
    for arguments, code, message in cases:
        assert message in shardfmt(*arguments, code=code).stderr
    assert (
        json.loads(shardfmt("verify", tmp_path / "taken", "--json", code=4).stdout)["error"] == "DamagedError"
    )


def test_names_never_drive_the_terminal(source, tmp_path):
    sf.save(
        {HOSTILE: torch.ones(2), "v": HOSTILE},
        tmp_path,
        mesh=sf.Mesh(**{HOSTILE: 1}),
        attachments={HOSTILE: b""},
    )
    results = [
        shardfmt("inspect", tmp_path),
        shardfmt("inspect", tmp_path, "--tensor", "*"),
        shardfmt("inspect", tmp_path, "--json"),
        shardfmt("diff", tmp_path, source, code=1),
        shardfmt("reshard", tmp_path, f"{tmp_path}-tp2", "--tp", "2", code=2),
    ]
    for result in results:
        text = result.stdout + result.stderr
        assert "[bold]" in text and text.replace("\n", "").isprintable()


def test_a_terminal_gets_a_progress_bar(source):
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "shardfmt", "verify", source]
    subprocess.run(
        command, stderr=terminal, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}, check=True
    )
    assert b"verify" in os.read(reader, 1 << 16)
    os.close(reader)
    os.close(terminal)
    assert shardfmt("verify", source).stderr == ""


def test_a_command_run_by_one_rank_of_a_trainer_works_alone(source):
    trainer = {**os.environ, "TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "RANK": "1"}
    code = "import subprocess, sys; subprocess.run([sys.executable, '-m', 'shardfmt', 'verify', sys.argv[1]])"
    assert b"every checksum holds" in subprocess.check_output(
        [sys.executable, "-c", code, source], env=trainer
    )


def under_two_launchers(arguments):
    """What each of two nodes prints."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", "2", *meeting, "--node-rank"]
    nodes = [
        subprocess.Popen([*torchrun, str(node), "-m", "shardfmt", *arguments], stdout=subprocess.PIPE)
        for node in range(2)
    ]
    printed = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0]
    return printed


def as_a_forked_rank(rank, arguments):
    """What this rank prints. All commands join the ranks alike, and a launcher takes seconds to start."""
    torch.distributed.init_process_group = lambda backend: None  # `run_ranks` has done that
    sys.argv = ["shardfmt", *map(str, arguments), "--distributed"]
    with redirect_stdout(io.StringIO()) as printed:
        main()
    return printed.getvalue()


def test_two_launchers_as_two_nodes_give_what_one_process_gives(source, tmp_path):
    config = {"model_type": "other"}
    sf.save(
        {"model": {f"w{i}": random_tensor((50,), seed=i) for i in range(6)}},
        tmp_path / "hf",
        attachments={"config.json": json.dumps(config).encode()},
    )

    def commands(out):
        return [
            ["reshard", source, out / "a", "--tp", "4"],
            ["verify", out / "a"],
            ["export", tmp_path / "hf", out / "b", "--format", "hf", "--max-file-size", "500"],
            ["export", out / "a", out / "c.safetensors", "--format", "safetensors"],
        ]

    for arguments in commands(tmp_path / "one"):
        shardfmt(*arguments)
    first, *others = commands(tmp_path / "two")
    printed = [under_two_launchers(first), *(run_ranks(2, as_a_forked_rank, other) for other in others)]
    assert [(bool(leader), bool(other)) for leader, other in printed] == [(True, False)] * 4

    def contents(folder):
        return {
            file.name: file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file() and file.name != "manifest.json"
        }

    assert contents(tmp_path / "one") == contents(tmp_path / "two") and len(contents(tmp_path / "two")) > 8


def test_output_that_cannot_be_written_is_no_difference(source):
    reader, closed = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full:
        cases = [(closed, source, 141), (full, source, 8), (closed, source / "absent", 3)]
        for output, second, code in cases:
            command = [sys.executable, "-m", "shardfmt", "diff", source, second, "--json"]
            finished = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
            assert finished.returncode == code and "Error" not in finished.stderr, finished.stderr
    os.close(closed)


def test_a_large_model_on_a_large_mesh_stays_readable(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(40, 40, bias=False) for _ in range(11)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(40)).sum().backward()
    optimizer.step()
    sf.save({"model": model, "optimizer": optimizer}, tmp_path / "whole")
    summary = shardfmt("inspect", tmp_path / "whole").stdout
    assert "optimizer/state/*.weight/{exp_avg,exp_avg_sq} (x11)" in summary
    assert '[{"lr": 0.001, "betas": [0.9, 0.999]' in summary

    sf.save({"w": torch.ones(30, 20)}, tmp_path / "w")
    (tmp_path / "plan").write_text('"w" = [{ axis = "dp", dim = 0 }, { dim = 1 }]')
    sf.reshard(tmp_path / "w", tmp_path / "wide", dp=30, tp=20, plan=tmp_path / "plan")
    lines = shardfmt("inspect", tmp_path / "wide", "--tensor", "w").stdout.strip().splitlines()
    assert "... 6 more bands" in lines[14]
    assert " ".join(lines[-2].replace("|", " ").split()) == "29:30 580 581 582 14 more 597 598 599"


def test_the_version_and_the_traceback_are_there_on_request(source):
    assert shardfmt("--version").stdout == f"shardfmt {sf.__version__}, format 1.1\n"
    for arguments in (["--traceback", "inspect", HOSTILE], ["inspect", HOSTILE, "--traceback"]):
        command = [sys.executable, "-m", "shardfmt", *arguments]
        finished = subprocess.run(command, capture_output=True, text=True)
        assert finished.returncode == 3 and finished.stderr.startswith("Traceback")
        assert "in inspect" in finished.stderr and finished.stderr.replace("\n", "").isprintable()


def test_an_operators_commands(source, tmp_path):
    selection = ["--only", "model", "--exclude", "*/out", "--rename", "model/qkv = model/w"]
    results = [
        shardfmt("reshard", source, tmp_path / "dcp", "--format", "dcp", *selection),
        shardfmt("copy", tmp_path / "dcp", tmp_path / "copy", "-vv"),
        shardfmt("scan", tmp_path / "copy"),
        shardfmt(
            "diff", source, tmp_path / "copy", "--exclude", "step", "--rename", "model/qkv=model/w", code=1
        ),
    ]
    assert not any("torch" in result.imports for result in results)
    assert "note: left out on request: model/out, step" in results[0].stderr
    assert "DEBUG shardfmt" in results[1].stderr and "DEBUG" not in results[0].stderr
    assert "all finite (1 tensor scanned)" in results[2].stdout
    assert "1 difference; 1 name compared" in results[3].stdout
    assert_same(sf.open(tmp_path / "copy").read("model/w"), WHOLE)

    sf.save({"w": torch.tensor([float("nan")])}, tmp_path / "nan")
    assert "w  1 NaN  0 infinite" in shardfmt("scan", tmp_path / "nan", code=1).stdout
    assert "OLD=NEW" in shardfmt("copy", source, tmp_path / "x", "--rename", "model", code=2).stderr
    assert "atol is a finite" in shardfmt("diff", source, source, "--atol=-1", code=2).stderr


def test_attached_files_get_their_names(source, tmp_path):
    for path in ("lr=0.1/config.json", "other/config.json"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(path)
    one, other = "~/lr=0.1/config.json", tmp_path / "other/config.json"
    copy, home = ["copy", source, tmp_path / "out", "--attach", one], {**os.environ, "HOME": str(tmp_path)}
    assert "two files would have the name" in shardfmt(*copy, "--attach", other, env=home, code=2).stderr
    assert "name one file" in shardfmt(*copy, "--attach", "other/", env=home, code=2).stderr
    shardfmt(*copy, "--attach", f"second={other}", env=home)
    attached = dict(sf.open(tmp_path / "out").attachments)
    assert attached == {"config.json": b"lr=0.1/config.json", "second": b"other/config.json"}


def test_inspect_tells_logical_bytes_from_stored_and_shared_ones(tmp_path):
    whole = with_every_method()
    step = as_delta(tmp_path, whole, compress_base=True)
    own, shared = (
        sum(file.stat().st_size for file in root.rglob("*.coded")) for root in (step, tmp_path / "shared")
    )
    summary = sf.inspect(step)
    assert [summary[key] for key in ("bytes", "stored_bytes", "shared_bytes")] == [
        whole.nbytes,
        own + shared,
        shared,
    ]
    assert f"of which {shared / 1000:.3g} kB in the run's shared files" in shardfmt("inspect", step).stdout
    assert summary["notices"] == []
    (notice,) = sf.inspect(shutil.copytree(step, tmp_path / "by-hand/step"))["notices"]
    assert "is missing" in notice and "shardfmt copy" in notice
