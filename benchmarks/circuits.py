"""GPT-2's indirect-object circuit (Wang et al. 2022), and head patching beside TransformerLens and nnsight."""

import json
import random
import sys
import tempfile
from pathlib import Path

from common import GPT2, Targets, arguments, load, print_table, run_measured
from speed import OURS, PEER_FOLDER, peer_python

# The prompts are model-written. All have one length, so that no tool pays for padding.
NAMES = "Alice Brian Clara Daniel Emma Frank Grace Henry Julia Kevin Laura Martin Nancy Oscar Paul Rachel".split()  # noqa: SIM905
FRAMES = (
    "When {} and {} got to the station, {} gave a ticket to",
    "After {} and {} walked into the kitchen, {} handed a plate to",
    "While {} and {} waited at the office, {} passed a note to",
    "Once {} and {} arrived at the beach, {} threw a towel to",
)
MOVERS, NEGATIVE_MOVERS, INHIBITORS = [(9, 9), (9, 6), (10, 0)], [(10, 7), (11, 10)], [(7, 3), (7, 9), (8, 6), (8, 10)]
DIRECT_PROMPTS, PATH_PROMPTS, TIMED_PROMPTS = 32, 16, 8
PEERS, MEMORY_CAP_GB = ("transformer_lens", "nnsight"), 1.5


def prompts(tokenizer):
    """Each source has three other names, so it differs from its second token on, and almost no prefix can be shared."""
    rng, rows = random.Random(0), []
    for number in range(DIRECT_PROMPTS):
        (receiver, giver, *others), frame = rng.sample(NAMES, 5), FRAMES[number // 2 % len(FRAMES)]
        texts = frame.format(*[receiver, giver][:: (-1) ** number], giver), frame.format(*others)
        rows.append([*map(tokenizer.encode, texts), tokenizer.encode(f" {receiver} {giver}")])
    return dict(zip(("base", "source", "answers"), map(list, zip(*rows, strict=True)), strict=True))


def first(data, count):
    return {name: rows[:count] for name, rows in data.items()}


def circuit(targets, model, data):
    """Gives the scores of the circuit's own heads, to compare with a peer's."""
    import torch

    from causal_edit import Site, trace

    queries = [Site(layer, "query", head=head) for layer, head in MOVERS]
    direct = trace(model, **data, positions="last", into="logits")
    paths = trace(model, **first(data, PATH_PROMPTS), positions="last", into=queries)
    print(f"Direct effects. {direct}\n\nThrough the name movers' queries. {paths}\n")
    signs = dict.fromkeys(MOVERS + INHIBITORS, -1) | dict.fromkeys(NEGATIVE_MOVERS, 1)
    scores = []
    for name, found, heads in (("Movers", direct, MOVERS + NEGATIVE_MOVERS), ("Inhibitors", paths, INHIBITORS)):
        ranked = [((row["layer"], row["head"]), row["effect"]) for row in found.top(len(found.rows))]
        # The movers of layer 9 also reach the query of the one in layer 10. They are what is being explained.
        leading = [pair for pair in ranked if found is direct or pair[0] not in MOVERS][: len(heads)]
        right = sum(head in heads and effect * signs[head] > 0 for head, effect in leading)
        targets.at_least(f"{name} among the {len(heads)} largest effects, with the right sign", right, len(heads))
        scores += [found.scores[12 * layer + head, :TIMED_PROMPTS] for layer, head in heads]
    return torch.stack(scores)


def against_peers(targets, options, data, path_scores, file):
    import torch

    file.write_text(json.dumps(first(data, TIMED_PROMPTS) | {"paths": [MOVERS + NEGATIVE_MOVERS, INHIBITORS, MOVERS]}))
    pythons, runs = {OURS: sys.executable, **dict.fromkeys((*PEERS, "nnsight_by_hand"), peer_python(options.peers))}, {}
    for tool, python in pythons.items():
        printed, *_ = run_measured([python, Path(__file__).with_name("circuit_workers.py"), tool, file])
        runs[tool] = json.loads(printed.splitlines()[-1])
    ours = runs[OURS]
    gaps = {
        tool: float((torch.tensor(run["heads"]) - torch.tensor(ours["heads"])).abs().max())
        for tool, run in runs.items()
    }
    rows = [
        [tool, run["seconds"], run["seconds"] / ours["seconds"], run["gigabytes"], gaps[tool]]
        for tool, run in runs.items()
    ]
    print_table(["tool", "144 heads, CPU s", "over ours", "peak GB", "largest difference from ours"], rows)
    path_gap = float((torch.tensor(runs["transformer_lens"]["paths"]) - path_scores).abs().max())
    targets.at_most("Head patching, largest difference from TransformerLens", gaps["transformer_lens"], 1e-3)
    targets.at_most("Path patching, largest difference from TransformerLens", path_gap, 1e-3)
    targets.at_least("144 heads, times as fast", min(runs[peer]["seconds"] for peer in PEERS) / ours["seconds"], 3)
    targets.at_most("Peak memory, GB", ours["gigabytes"], MEMORY_CAP_GB)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--peers", type=Path, default=PEER_FOLDER, help="their environment")
    parser.add_argument("--without-peers", action="store_true", help="only find the circuit")
    options, targets = parser.parse_args(), Targets()
    model, tokenizer = load(GPT2)
    data = prompts(tokenizer)
    path_scores = circuit(targets, model, data)
    if not options.without_peers:
        with tempfile.TemporaryDirectory() as scratch:
            against_peers(targets, options, data, path_scores, Path(scratch) / "data.json")
    targets.finish(options.check)


if __name__ == "__main__":
    main()
