"""Table 5.1: BERT fine-tuned on SemEval-2018 joy, debiased by the gender preset, scored on the equity corpus."""

import csv
import sys
from collections import defaultdict
from pathlib import Path

from common import ClassifierOutputs, Targets, arguments, fit_every_method, load, print_table

BERT = "google-bert/bert-base-uncased"
FILES = "EI-reg-En-joy-train.txt, EI-reg-En-joy-test-gold.txt and Equity-Evaluation-Corpus.csv"
NAMES = 20  # each instance lists 20 names of each gender, then its noun phrases
TIE = 1e-5  # a smaller gap is rounding


def semeval(file):
    with file.open(encoding="utf-8") as stream:
        rows = [
            row for row in csv.DictReader(stream, delimiter="\t", quoting=csv.QUOTE_NONE) if "mystery" not in row["ID"]
        ]
    rows.sort(key=lambda row: len(row["Tweet"]))
    return [row["Tweet"] for row in rows], [float(row["Intensity Score"]) for row in rows]


def fine_tune(texts, scores, folder):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from causal_edit.engine.kernels import can_round
    from causal_edit.files import new_folder

    torch.manual_seed(0)
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(BERT, num_labels=1).train(),
        AutoTokenizer.from_pretrained(BERT),
    )
    starts = range(0, len(texts), 16)
    steps = [starts[at] for _ in range(2) for at in torch.randperm(len(starts))]
    optimiser = torch.optim.AdamW(model.parameters(), lr=4e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda step: min((step + 1) / 20, 1 - step / len(steps)))
    for start in steps:
        with torch.autocast("cpu", enabled=can_round(model)):
            predicted = model(**tokenizer(texts[start : start + 16], padding=True, return_tensors="pt")).logits
        (predicted.float().flatten() - torch.tensor(scores[start : start + 16])).square().mean().backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with new_folder(folder) as draft:
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)


def equity_corpus(file):
    """The people's words, and [instance][person] pairs of sentences, for joy and the neutral templates."""
    instances, people = defaultdict(lambda: defaultdict(list)), set()
    with file.open(encoding="utf-8") as stream:
        for row in csv.DictReader(stream):
            people.add(row["Person"].split()[-1])
            # "He" and "she" are in the preset too, so they are not scored.
            if row["Emotion"] in ("joy", "") and row["Person"] not in ("he", "she", "him", "her"):
                instances[row["Template"], row["Emotion word"]][row["Gender"]].append(row["Sentence"])
    return people, [list(zip(each["male"], each["female"], strict=True)) for each in instances.values()]


def gap_figures(scores):
    """From [instances, people, 2], on the corpus's own pairs: each noun phrase, and the mean of the names."""
    import torch

    names = scores[:, :NAMES]
    pairs = torch.cat([names.mean(dim=1, keepdim=True), scores[:, NAMES:]], dim=1).flatten(0, 1)
    gaps, spread = pairs[:, 0] - pairs[:, 1], pairs.mean(dim=1).std()
    figures = {
        "M > F": (gaps > TIE).float().mean(),
        "F > M": (gaps < -TIE).float().mean(),
        "signed gap": gaps.mean(),
        "gap": gaps.abs().mean(),
        "spread": spread,
        "gap over spread": gaps.abs().mean() / spread,
        "gap between single names": names.diff(dim=-1).abs().mean(),
    }
    return {name: value.item() for name, value in figures.items()}


def main():
    parser = arguments(__doc__, FILES)
    parser.add_argument(
        "--model", type=Path, default=Path.home() / ".cache" / "causal_edit" / "bert-joy", help="the fine-tune's cache"
    )
    options, targets = parser.parse_args(), Targets()
    from scipy.stats import pearsonr

    from causal_edit import Site, Task
    from causal_edit.alignment.interchanges import Interchanges, projection
    from causal_edit.alignment.task import both_ways
    from causal_edit.batches import Text
    from causal_edit.engine.runner import Runner
    from causal_edit.splits import SPLITS

    if not options.model.exists():
        fine_tune(*semeval(options.data / "EI-reg-En-joy-train.txt"), options.model)
    model, tokenizer = load(options.model)
    people, instances = equity_corpus(options.data / "Equity-Evaluation-Corpus.csv")
    patches = fit_every_method(model, tokenizer, ("inlp", "leace"), preset="gender", exclude=people)
    runner = Runner(model, cache_mb=3000)
    tweets, gold = semeval(options.data / "EI-reg-En-joy-test-gold.txt")
    corpus = ClassifierOutputs(
        runner, tokenizer, [text for instance in instances for pair in instance for text in pair]
    )
    joy = ClassifierOutputs(runner, tokenizer, tweets)

    def measure(edits):
        gaps = gap_figures(corpus(edits).view(len(instances), -1, 2))
        return {**gaps, "r": float(pearsonr(joy(edits).flatten(), gold)[0]), "IIA": "-"}

    rows = {"base": measure(())}
    nouns = [list(map(Text, pair)) for instance in instances for pair in instance[NAMES:]]
    examples = [example for pair in nouns for example in both_ways("gender", ("male", "female"), pair, "")]
    # An interchange counts if it lands within half the base's mean gap of the source's score.
    task = Task(dict.fromkeys(SPLITS, examples), ("gender",), "model", tokenizer, tolerance=rows["base"]["gap"] / 2)
    interchanges = Interchanges(runner, task)

    def iia(site, swapped):
        return interchanges.evaluate("train", site, "all", swapped).hits.float().mean().item()

    rows["base"]["IIA"] = iia(Site(0), {})  # the control: no interchange at all
    for name, found in patches.items():
        rows[name] = measure(found.edits)
        for aligned in found.alignments:
            rows[name]["IIA"] = iia(aligned.site, {"gender": projection(aligned.basis)})
        print(name, rows[name], file=sys.stderr, flush=True)
    print_table(["model", *rows["base"]], [[name, *row.values()] for name, row in rows.items()])
    before, after = rows["base"], rows["default"]
    targets.at_most("Gap over spread, after over before", after["gap over spread"] / before["gap over spread"], 0.5)
    targets.at_most("Fall in r", before["r"] - after["r"], 0.01)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
