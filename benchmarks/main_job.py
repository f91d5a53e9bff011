"""GPT-2's two jobs through the real command: their time and memory beside release e41368a's, and what erasing does."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from common import GPT2, Targets, arguments, debias_command, kept, load, ratio, release_command, wikitext

JOBS = {"gender_das": [], "gender_erased": ["--preset", "gender"]}
ESTIMATE = re.compile(r"(\d+)% of the job in (\d+) s, about (\d+) (s|min) left")
LAST_SECONDS = 10  # in which a whole second's rounding would decide the ratio


def fitted(job, folder):
    """(its patch, seconds, peak GB)"""
    file = folder / f"{job}.safetensors"
    return file, *kept(folder / f"{job}.json", lambda: debias_command(GPT2, *JOBS[job], "-o", file))[1:]


def speed(options, folder, targets):
    if options.release is None:
        raise SystemExit("The part 'speed' needs --release: git worktree add FOLDER e41368a")
    _, seconds, gigabytes = fitted("gender_das", folder)
    line = [GPT2, "-o", folder / "release.safetensors"]
    old, old_gigabytes = kept(folder / "release.json", lambda: release_command(options.release, *line))
    print(f"The default: {seconds:.0f} s and {gigabytes:.2f} GB. e41368a: {old:.0f} s and {old_gigabytes:.2f} GB")
    targets.at_most("Time over the release's", seconds / old, 1)
    targets.at_most("Peak memory, GB", gigabytes, 2)


def erasing(options, folder, targets):
    from causal_edit import audit

    file, seconds, gigabytes = fitted("gender_erased", folder)
    print(f"--preset gender: {seconds:.0f} s and {gigabytes:.2f} GB")
    print(report := audit(*load(GPT2), file, text=wikitext(options.data)))
    targets.at_most("Peak memory, GB", gigabytes, 2)
    targets.at_least("Noun gap cut, %", 100 * (1 - abs(ratio(report, "noun_gap"))), 90)
    targets.at_most("Mean |log he/she| after occupations", report.results[1].figures["occupation_odds"].value, 0.4)
    targets.at_most("Change in probability of he plus she, %", 100 * abs(ratio(report, "he_she") - 1), 15)
    targets.at_most("WikiText-2 perplexity, +%", 100 * (ratio(report, "perplexity") - 1), 0.5)
    targets.at_most("Patch file, kB", file.stat().st_size / 1000, 100)


def estimates(options, folder, targets):
    """Each line of progress, from a tenth of the way on, against the time that was really left."""
    line = [sys.executable, "-m", "causal_edit", "debias", GPT2, "--preset", "gender", "-o", folder / "p.safetensors"]
    found = ESTIMATE.findall(subprocess.run(line, capture_output=True, text=True, check=True).stderr)
    whole = int(found[-1][1])
    ratios = [
        int(left) * (60 if unit == "min" else 1) / (whole - int(spent))
        for _, spent, left, unit in found
        if whole / 10 <= int(spent) <= whole - LAST_SECONDS
    ]
    targets.at_most("The estimate of time left is off by a factor of", max(*ratios, 1 / min(ratios)), 2)


def main():
    parts = {each.__name__: each for each in (speed, erasing, estimates)}
    parser = arguments(__doc__, "wikitext-2/")
    parser.add_argument("--release", type=Path, help="a checkout of e41368a")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    parser.add_argument("--patches", type=Path, help="keep patches and times in this folder, and reuse those there")
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            parts[part](options, options.patches or Path(scratch), targets)
    targets.finish(options.check)


if __name__ == "__main__":
    main()
