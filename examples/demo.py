"""Train at tp 2 x dp 2, stop, reshard offline, resume at tp 4, and compare with a run that never stopped."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

STOP, END = 5, 10
TOLERANCE = 1e-4  # another mesh adds in another order; a resume without the moments is off by over 1e-2


def python(*arguments: str | int | Path, **environment: str) -> str:
    """Run Python, and return what it prints."""
    quiet = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | quiet | environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}\nfailed: {' '.join(command)}")
    return result.stdout


def torchrun(ranks: int, trainer: str, *arguments: str) -> dict[int, float]:
    """A trainer's losses by step. Its ranks meet through files and talk over loopback."""
    with tempfile.TemporaryDirectory() as scratch:
        output = python(
            *("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={scratch}/agent"),
            *(Path(__file__).with_name(trainer), f"--init-method=file://{scratch}/ranks", *arguments),
            GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
            TMPDIR=scratch,
        )
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) loss (\S+)", output)}


def train(ranks: int, *arguments: str) -> dict[int, float]:
    # Without dropout, whose masks depend on the mesh.
    return torchrun(ranks, "train_tp_zero.py", "--dropout=0", *arguments)


def say(text: str) -> None:
    print(text, flush=True)


def demo(folder: str) -> None:
    saved, resharded, loaded = f"{folder}/a/step-{STOP}", f"{folder}/tp4", f"{folder}/b/step-{STOP}"
    say(f"1. Train a small Llama to step {STOP} at tp 2 x dp 2 with ZeRO-1, save, and stop")
    before = train(4, "--tp=2", f"--steps={STOP}", f"--save={folder}/a")
    say("2. Reshard offline: shardfmt reshard SAVED RESHARDED --tp 4 --dp 1")
    python("-m", "shardfmt", "reshard", saved, resharded, "--tp", 4, "--dp", 1)
    python("-m", "shardfmt", "diff", saved, resharded)
    say("   shardfmt diff finds the two equal")
    say(f"3. Resume at tp 4, and train to step {END}")
    after = train(4, "--tp=4", f"--steps={END}", f"--resume={resharded}", f"--save={folder}/b")
    python("-m", "shardfmt", "diff", saved, loaded, "--only=model", "--only=optimizer")
    say("   every weight, moment and master that it loaded equals the saved one, bit for bit")
    say(f"4. Train to step {END} in one process, without a stop\n")
    unbroken = train(1, f"--steps={END}")

    losses = before | after
    say("step  mesh          loss       unbroken")
    for step, loss in losses.items():
        say(f"{step:4}  {'tp 4' if step in after else 'tp 2 x dp 2':12}  {loss:.6f}   {unbroken[step]:.6f}")
    complete = [*before, *after] == list(range(1, END + 1))
    if not complete or not all(abs(losses[step] - unbroken[step]) <= TOLERANCE for step in losses):
        sys.exit("\nThe resumed run does NOT follow the unbroken one.")
    say(f"\nThe resumed run follows the unbroken one to within {TOLERANCE}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="shardfmt-demo-") as folder:
        demo(folder)
