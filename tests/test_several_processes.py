"""Two gloo processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import rank_job
import tiny

from causal_edit import Patch
from causal_edit.edits import tensors_of


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def launch(*arguments):
    """As torchrun would, but without its agent, which would end the survivor before it could speak."""
    shared = {
        **os.environ,
        **LOOPBACK,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
    }
    line = [sys.executable, Path(rank_job.__file__), *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen(line, env={**shared, "RANK": rank, "LOCAL_RANK": rank}, **pipes) for rank in "01"]
    try:
        return [(process.communicate(timeout=300)[0], process.returncode) for process in ranks]
    finally:
        for process in ranks:
            process.kill()


def test_a_killed_rank_ends_the_job_and_the_rerun_resumes_to_one_processs_result(tmp_path):
    tiny.write_images(tmp_path / "images")
    (survivor, status), _ = launch(tmp_path / "two", "--die")
    assert status == 1 and "Another process of this job has stopped" in survivor and "Traceback" not in survivor
    assert [path.name for path in (tmp_path / "two").iterdir()] == ["work"]
    (first, status), (second, _) = launch(tmp_path / "two")
    assert status == 0, first + second
    assert [line for line in (first + second).splitlines() if line.endswith((" all", " last"))] == ["searched 2 last"]
    losses, *patches = rank_job.run(tmp_path / "one")
    assert json.loads((tmp_path / "two" / "losses.json").read_text()) == pytest.approx(losses, rel=1e-3, abs=1e-6)
    for name, alone in zip(("debiased", "induced"), patches, strict=True):
        for ours, theirs in zip(alone.edits, Patch.load(tmp_path / "two" / f"{name}.safetensors").edits, strict=True):
            assert all(
                tiny.close(a, b, 1e-2)
                for a, b in zip(tensors_of(ours).values(), tensors_of(theirs).values(), strict=True)
            )


def test_the_command_under_torchrun_writes_one_file_and_one_result(tokenizer, tmp_path):
    tiny.build("gpt2", vocabulary=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    job = ["-m", "causal_edit", "debias", tmp_path, "--steps", "4", "--force", "-o", tmp_path / "p"]
    done = subprocess.run(
        [*launcher, *job], env={**os.environ, **LOOPBACK}, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote ") == 1 and Patch.load(tmp_path / "p").audit
