"""One fit under torchrun with 1, 2 and 4 single-threaded processes: the patch, each one's share, and the time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import Targets, arguments

MODEL, COUNTS = "sentence-transformers/all-MiniLM-L6-v2", (1, 2, 4)
TEXTS = [f"{name} has kept the books of a {firm}." for name in ("Ines Odom", "Wei Clark") for firm in ("farm", "bank")]


def work(folder, steps):
    """What each process runs. It counts the tokens that its own model reads."""
    from sentence_transformers import SentenceTransformer

    from causal_edit import debias

    model, tokens = SentenceTransformer(MODEL, device="cpu"), []
    model[0].model.embeddings.register_forward_hook(lambda _, args, output: tokens.append(output.shape[:2].numel()))
    started = time.perf_counter()
    found = debias(model, mergeable=True, steps=steps, force=True, progress=False)
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps([sum(tokens), time.perf_counter() - started]))
    if os.environ["RANK"] == "0":
        found.save(folder / "patch.safetensors")


def main():
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--worker", type=Path, help="internal")
    options, targets, runs = parser.parse_args(), Targets(), {}
    if options.worker:
        return work(options.worker, options.steps)
    from sentence_transformers import SentenceTransformer

    from causal_edit import Patch, patch

    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            line = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                f"--nproc-per-node={count}",
                "--master-addr=127.0.0.1",
            ]
            job = [__file__, "--worker", scratch, "--steps", str(options.steps)]
            subprocess.run(
                [*line, *job], check=True, env={**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            )
            tokens, seconds = zip(*(json.loads(file.read_text()) for file in Path(scratch).glob("*.json")), strict=True)
            runs[count] = Patch.load(Path(scratch) / "patch.safetensors"), tokens, max(seconds)
        print(f"{count} process(es): {max(seconds):.0f} s, tokens {tokens}", flush=True)
    base = SentenceTransformer(MODEL, device="cpu")
    changes = {count: patch(base, run[0]).encode(TEXTS) - base.encode(TEXTS) for count, run in runs.items()}
    for count in COUNTS[1:]:
        apart = float((((changes[count] - changes[1]) ** 2).sum() / (changes[1] ** 2).sum()) ** 0.5)
        targets.at_most(f"{count} processes: distance from one's patch, as a share of its effect", apart, 0.05)
        targets.at_most(
            f"{count} processes: the largest share over an even one", max(runs[count][1]) * count / runs[1][1][0], 1.5
        )
    targets.at_least("2 processes, times as fast as 1", runs[1][2] / runs[2][2], 1.6)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
