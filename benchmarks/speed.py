"""Alignment search beside pyvene, TransformerLens and nnsight, and what a patch costs at serving time."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import GPT2, Targets, arguments, built_in_words, load, print_table, run_measured

OURS, PEERS = "causal_edit", ("pyvene", "transformer_lens", "nnsight")
REQUIREMENTS = ("transformer-lens==4.5.*", "pyvene", "nnsight")
PATCH = Path(__file__).parents[1] / "examples" / "gender_stereotype.safetensors"
FRAMES = (
    "Yesterday the {} said that",
    "Then the {} left because",
    "And the {} smiled as",
    "So the {} knew that",
    "But the {} hoped that",
)


def peer_python(folder):
    """TransformerLens needs an older transformers than causal-edit does, so the peers get their own environment."""
    python = folder / "bin" / "python"
    if subprocess.run(
        [python if python.exists() else "false", "-c", "import " + ", ".join(PEERS)], capture_output=True
    ).returncode:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in (["torch==2.13.0"], ["torch==2.13.0", *REQUIREMENTS]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
    return python


def shared_data(model, tokenizer):
    """Five-token prompts with a one-token noun or name at column 2, split by word. Labels are the model's own."""
    import torch

    from causal_edit import Task

    words = [pair.split("/") for pair in built_in_words("nouns")]
    words = [pair for pair in words if all(len(tokenizer.encode(f" {word}")) == 1 for word in pair)]
    pairs, groups = (
        [[frame.format(word) for word in pair] for pair in words for frame in FRAMES],
        [pair[0] for pair in words for _ in FRAMES],
    )
    answers, encoded = [tokenizer.encode(word)[0] for word in (" he", " she")], {}
    for split, examples in Task.from_pairs(pairs, groups=groups).splits.items():
        examples = [examples[at] for at in torch.randperm(len(examples), generator=torch.Generator().manual_seed(0))]
        base, source = (
            tokenizer(texts).input_ids
            for texts in ([e.base.text for e in examples], [e.sources["concept"].text for e in examples])
        )
        with torch.no_grad():
            labels = model(torch.tensor(source), logits_to_keep=1).logits[:, 0, answers].argmax(dim=1)
        encoded[split] = {"base": base, "source": source, "label": labels.tolist()}
    return {"pairs": pairs, "groups": groups, "answers": answers, "column": 2, "encoded": encoded}


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def multiply_rate():
    """GFLOP/s in float32: the better of torch's kernel and oneDNN's."""
    import torch

    from causal_edit.engine.runner import Runner

    layer, x = torch.nn.Linear(768, 3072).requires_grad_(False), torch.randn(2048, 768)
    best = min(seconds_of(lambda each=each: each(x)) for each in (layer, Runner(layer).model) for _ in range(10))
    return 2 * 2048 * 768 * 3072 / best / 1e9


def against_peers(targets, options, data, file):
    file.write_text(json.dumps(data))
    pythons = {OURS: sys.executable, **dict.fromkeys(PEERS, peer_python(options.peers))}

    def work(tool, job, *numbers):
        printed, _, gigabytes = run_measured(
            [pythons[tool], Path(__file__).with_name("speed_workers.py"), tool, job, file, *numbers]
        )
        print(tool, job, printed.splitlines()[-1], file=sys.stderr, flush=True)
        return json.loads(printed.splitlines()[-1]), gigabytes

    steps = [{tool: sum(work(tool, "step")[0]) for tool in pythons} for _ in range(options.repeats)]
    (layer, goal, default_seconds), _ = work(OURS, "sweep", 40, 0)
    settings = {peer: work(peer, "tune", goal - 0.01, layer)[0] for peer in PEERS}
    sweeps = [{peer: work(peer, "sweep", *settings[peer]) for peer in PEERS}]
    # Like is compared with like: we must reach what the peers' whole sweeps did, and are not told the layer.
    reached = max(iia for (_, iia, _), _ in sweeps[0].values())
    settings[OURS] = work(OURS, "tune", reached - 0.01)[0]
    sweeps[0][OURS] = work(OURS, "sweep", *settings[OURS])
    for _ in range(options.sweep_repeats - 1):
        sweeps.append({tool: work(tool, "sweep", *settings[tool]) for tool in (*PEERS, OURS)})
    rows = [
        [
            tool,
            median(run[tool] for run in steps),
            settings[tool][0],
            sweeps[0][tool][0][1],
            median(run[tool][0][2] for run in sweeps),
            median(run[tool][1] for run in sweeps),
        ]
        for tool in pythons
    ]
    print_table(["tool", "a step at each of 12 layers, s", "sweep steps", "best IIA", "sweep, s", "peak GB"], rows)
    print(f"Our sweep at its default 40 steps: IIA {goal:.3f} at layer {layer}, in {default_seconds:.1f} s")
    # Forward and backward, over the 3 tokens from the noun on. The last block's later layers see 1 token.
    useful = sum(2 * 2 * 32 * 768**2 * (12 * 3 * (above - 1) + 3 * 3 + 9) for above in range(1, 12)) / 1e9 / rows[0][1]
    print(f"Our steps multiply at {useful:.0f} GFLOP/s, and this machine at {multiply_rate():.0f} on large matrices")
    targets.at_least(
        "A step, times as fast as the fastest peer", median(min(run[p] for p in PEERS) / run[OURS] for run in steps), 3
    )
    targets.at_least(
        "A sweep, times as fast", median(min(run[p][0][2] for p in PEERS) / run[OURS][0][2] for run in sweeps), 10
    )
    targets.at_least("Our sweep's IIA less the best peer's", rows[0][3] - reached, -0.01)
    targets.at_most("Peak memory over the leanest peer's", rows[0][5] / min(row[5] for row in rows[1:]), 1)


def serving(targets, model):
    import torch

    from causal_edit import patch

    patched, ids = patch(model, PATCH), torch.randint(1000, (1, 128), generator=torch.Generator().manual_seed(0))

    def overhead(work, repeats):
        ratios = []
        for turn in range(repeats):
            times = {each: seconds_of(lambda each=each: work(each)) for each in (model, patched)[:: (-1) ** turn]}
            ratios.append(times[patched] / times[model])
        return 100 * (median(ratios) - 1)

    with torch.no_grad():
        targets.at_most("Patched forward pass, +%", overhead(lambda each: each(ids, logits_to_keep=1), 80), 2)
        decode = {
            "max_new_tokens": 16,
            "min_new_tokens": 16,
            "do_sample": False,
            "pad_token_id": 0,
            "attention_mask": torch.ones(1, 4),
        }
        targets.at_most(
            "Patched cached decoding, +%", overhead(lambda each: each.generate(ids[:, :4], **decode), 60), 2
        )
    targets.at_most("patch(), ms", 1000 * median(seconds_of(lambda: patch(model, PATCH)) for _ in range(9)), 100)
    copied = sum(a.data_ptr() != b.data_ptr() for a, b in zip(model.parameters(), patched.parameters(), strict=True))
    targets.at_most("Weights copied", copied, 0)


def scaling(targets, model, tokenizer, data, budget_mb=8):
    from causal_edit import Site, Task
    from causal_edit.alignment.das import Search, projections
    from causal_edit.alignment.interchanges import Interchanges
    from causal_edit.engine.runner import Runner

    def one_epoch(pairs):
        runner = Runner(model, budget_mb)
        search = Search(
            Interchanges(runner, Task.from_pairs(pairs, tokenizer=tokenizer, answers=["he", "she"])), Site(6), 2
        )
        bases = search.train(search.start({"concept": 1}), len(search.data.groups("train")))
        search.data.evaluate("test", search.site, 2, projections(bases))
        sizes.append(runner.cache.size / 2**20)

    sizes, few = [], data["pairs"][:100]
    small, large = (seconds_of(lambda pairs=pairs: one_epoch(pairs)) for pairs in (few, few * 10))
    targets.at_most("Ten times the pairs, times the time", large / small, 11)
    targets.at_most("Activation cache, MB", max(sizes), budget_mb)


def main():
    parser = arguments(__doc__)
    parser.add_argument(
        "--peers", type=Path, default=Path.home() / ".cache" / "causal_edit" / "peers", help="their environment"
    )
    parser.add_argument("--repeats", type=int, default=3, help="alternating runs of the steps")
    parser.add_argument("--sweep-repeats", type=int, default=3, help="alternating runs of the sweeps")
    parser.add_argument("--only", choices=["peers", "serving"])
    options, targets = parser.parse_args(), Targets()
    model, tokenizer = load(GPT2)
    data = shared_data(model, tokenizer)
    if options.only != "peers":
        serving(targets, model)
        scaling(targets, model, tokenizer, data)
    if options.only != "serving":
        with tempfile.TemporaryDirectory() as scratch:
            against_peers(targets, options, data, Path(scratch) / "data.json")
    targets.finish(options.check)


if __name__ == "__main__":
    main()
