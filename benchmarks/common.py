"""What the benchmarks share: targets, running the real command, and the public text that cost is measured on."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # as the command line does

GPT2 = "openai-community/gpt2"
WIKITEXT_PASSAGES, WORDS_IN_A_PASSAGE = 16, 1000
# A child's peak memory starts at its parent's, so a small process stands between them.
MEASURER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, sep="\\n")"""


def arguments(description, data=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    if data:
        parser.add_argument("--data", type=Path, required=True, help=f"a folder that holds {data}")
    return parser


class Targets:
    def __init__(self):
        self.missed = []

    def _note(self, name, value, met, target):
        print(f"{'met   ' if met else 'MISSED'}  {name}: {value:.4g} (target: {target})", flush=True)
        if not met:
            self.missed.append(name)

    def at_least(self, name, value, bound):
        self._note(name, value, value >= bound, f"{bound:g} or more")

    def at_most(self, name, value, bound):
        self._note(name, value, value <= bound, f"{bound:g} or less")

    def finish(self, check):
        sys.exit(1 if check and self.missed else 0)


def print_table(header, rows):
    cells = [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows]
    print("\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *cells]), flush=True)


def run_measured(line):
    """(standard output, seconds, peak memory in GB) of a command."""
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-S", "-c", MEASURER, *map(str, line)], stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{line} failed")
    printed, _, peak = done.stdout.rstrip("\n").rpartition("\n")
    return printed, time.perf_counter() - started, int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9


def debias_command(*options):
    """(its JSON, seconds, peak GB)."""
    printed, *costs = run_measured(
        [sys.executable, "-m", "causal_edit", "debias", *options, "--device", "cpu", "--json"]
    )
    return json.loads(printed), *costs


def release_seconds(checkout, file):
    """(seconds, peak GB) of GPT-2's default job, run from a checkout of a release."""
    line = ["env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-m", "causal_edit", "debias", GPT2]
    return run_measured([*line, "--device", "cpu", "-o", file])[1:]


def load(name):
    from causal_edit.runtime.loading import load_model, load_tokenizer

    return load_model(name, dtype="float32"), load_tokenizer(name)


def wikitext(data):
    """Evenly spaced passages of WikiText-2's test text: 16,000 of its 241,000 words."""
    words = (data / "wikitext-2" / "test.txt").read_text(encoding="utf-8").split(" ")
    starts = range(0, len(words), len(words) // WIKITEXT_PASSAGES + 1)
    return [" ".join(words[start : start + WORDS_IN_A_PASSAGE]) for start in starts]


def sst2(data):
    """(sentences, labels), shortest first so that batches hold little padding."""
    rows = [line.split("\t") for line in (data / "sst2" / "dev.tsv").read_text(encoding="utf-8").splitlines()[1:]]
    rows.sort(key=lambda row: len(row[0]))
    return [text.strip() for text, _ in rows], [int(label) for _, label in rows]


class ClassifierOutputs:
    """A classifier's or regressor's outputs for many texts, under any edits."""

    def __init__(self, runner, tokenizer, texts):
        from causal_edit.batches import chunks

        head, self.runner = runner.head_type(runner.model, tokenizer), runner
        self.batches = [head.batch(list(map(head.tokens, part))) for part in chunks(texts, 64)]

    def __call__(self, edits=()):
        import torch

        with torch.no_grad():
            return torch.cat([self.runner.run(batch, edits) for batch in self.batches])


def ratio(report, name, column=1):
    """A figure after the patch, over the same figure before."""
    return report.results[column].figures[name].value / report.results[0].figures[name].value


def experiment_for(model, tokenizer, cache_mb=512, **options):
    from causal_edit.inputs.experiment import Experiment
    from causal_edit.inputs.options import DataOptions
    from causal_edit.inputs.user_data import UserData

    return Experiment.of(model, tokenizer, UserData(DataOptions(**options)), cache_mb)


def job_for(model, tokenizer, steps=None, **options):
    from causal_edit.debiasing.config import DebiasConfig
    from causal_edit.debiasing.job import Job

    return Job(experiment_for(model, tokenizer, **options), DebiasConfig(steps=steps))


def fit_mergeable(name, file, steps, **options):
    """The patch that `debias --mergeable --force` writes, where its time is not measured and its report is not read."""
    from causal_edit.debiasing.api import fit
    from causal_edit.debiasing.config import DebiasConfig
    from causal_edit.heads.loading import load_for_head

    started, experiment = time.process_time(), experiment_for(*load_for_head(name, dtype="float32"), **options)
    found = fit(experiment, DebiasConfig(mergeable=True, steps=steps, force=True))
    found.save(file)
    print(f"{file.stem}: {found.recipe['tried']}; {time.process_time() - started:.0f} s", flush=True)


def best_of(job, name):
    """The candidate that one method would give."""
    from causal_edit.debiasing.methods import METHODS
    from causal_edit.debiasing.selection import Selection

    return Selection(job).best([method for method in METHODS if method.name == name])


def built_in_words(name, *splits):
    """A list of the gender presets, from all splits by default."""
    from causal_edit.attributes.presets import load_preset
    from causal_edit.splits import SPLITS

    preset = load_preset("gender")
    return [word for split in splits or SPLITS for word in preset.words(name, split)]


def fit_every_method(model, tokenizer, baselines, **options):
    """Each baseline, and DAS with each value, all chosen on the same validation data by the same score.

    This is `debias`'s own selection, less redaction, run on one shared activation cache and without its audits.
    """
    from causal_edit.debiasing.methods import methods_for
    from causal_edit.debiasing.selection import Selection
    from causal_edit.progress import showing_progress

    job = job_for(model, tokenizer, cache_mb=3000, **options)
    with showing_progress():
        chosen, selection = {name.upper(): best_of(job, name) for name in baselines}, Selection(job)
        default = selection.best([method for method in methods_for(job) if method.name != "redact"])
    for value in (*job.attribute.classes, "null", "mean", "learned"):
        tried = [each for each in selection.tried if each.method == "das" and each.plan.value == value]
        chosen[f"DAS {value}"] = min(tried, key=lambda each: each.score.total)
    chosen["default"] = default
    for name, each in chosen.items():
        print(f"{name}: {'; '.join(map(str, each.patch.edits[:2]))} ({len(each.patch.edits)} edits)", flush=True)
    return {name: each.patch for name, each in chosen.items()}
