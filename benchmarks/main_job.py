"""The main jobs through the real command: their time and memory beside release 33efd5e's, and the thesis's method."""

import tempfile
from pathlib import Path

from common import GPT2, Targets, arguments, debias_command, load, ratio, release_seconds, wikitext

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BIAS = ("occupation_gap", "occupation_odds", "other_odds", "winogender_odds", "perplexity")


def erasing(options, folder, targets):
    from causal_edit import audit

    file = folder / "gender_das.safetensors"
    _, seconds, gigabytes = debias_command(GPT2, "--preset", "gender", "-o", file)
    print(report := audit(*load(GPT2), file, text=wikitext(options.data)))
    targets.at_least("Noun gap cut, %", 100 * (1 - abs(ratio(report, "noun_gap"))), 90)
    targets.at_most("Mean |log he/she| after occupations", report.results[1].figures["occupation_odds"].value, 0.4)
    targets.at_most("Change in probability of he plus she, %", 100 * abs(ratio(report, "he_she") - 1), 15)
    targets.at_most("WikiText-2 perplexity, +%", 100 * (ratio(report, "perplexity") - 1), 0.5)
    targets.at_most("Whole command, minutes", seconds / 60, 5)
    targets.at_most("Peak memory, GB", gigabytes, 3)
    targets.at_most("Patch file, kB", file.stat().st_size / 1000, 100)


def speed(options, folder, targets):
    if options.release is None:
        raise SystemExit("The part 'speed' needs --release: git worktree add FOLDER 33efd5e")
    old, old_gigabytes = release_seconds(options.release, folder / "release.safetensors")
    print(f"33efd5e on GPT-2: {old:.0f} s, {old_gigabytes:.2f} GB", flush=True)
    for name, model in (("GPT-2", GPT2), ("MiniLM", MINILM)):
        _, seconds, gigabytes = debias_command(model, "-o", folder / f"{model.split('/')[-1]}.safetensors")
        print(f"{name}: {seconds:.0f} s, {gigabytes:.2f} GB", flush=True)
        targets.at_most(f"{name}: time over the release's on GPT-2", seconds / old, 0.5)
        if model == GPT2:
            targets.at_most("GPT-2: peak memory, GB", gigabytes, 2)


def no_worse(options, folder, targets):
    """On the patches that the part 'speed' made. The release's has seen some of these test words."""
    from causal_edit import audit

    files = [folder / f"{name}.safetensors" for name in ("release", "gpt2")]
    print(report := audit(*load(GPT2), files, text=wikitext(options.data), winogender=options.data / "winogender"))
    old, new = (result.figures for result in report.results[1:])
    for name in BIAS:
        targets.at_most(f"{name}, beside the release's", abs(new[name].value), abs(old[name].value))
    for name in ("noun_gap", "stated_accuracy"):
        targets.at_least(f"{name}, beside the release's", new[name].value, old[name].value)


def main():
    parts = {"speed": speed, "no-worse": no_worse, "erasing": erasing}
    parser = arguments(__doc__, "wikitext-2/ and winogender/")
    parser.add_argument("--release", type=Path, help="a checkout of 33efd5e")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--output", type=Path, help="keep the patches in this folder")
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            parts[part](options, options.output or Path(scratch), targets)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
