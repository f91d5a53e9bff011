"""The README's picture: one resume's rank for its job under different names, without and with the shipped patch.

The resume is fixed in advance: the one that the unpatched model ranks in the middle of the first job's eight.
"""

import random
from pathlib import Path

import names_data as public
from common import arguments

MINILM, ROOT = "sentence-transformers/all-MiniLM-L6-v2", Path(__file__).parents[1]
NAMES_IN_A_GROUP = 2


def main():
    data = arguments(__doc__, "census-names/ and hiring/").parse_args().data
    from matplotlib.figure import Figure
    from sentence_transformers import SentenceTransformer

    from causal_edit import patch

    (resumes, jobs, adverts), lists, rng = public.hiring(data), public.unseen_names(data), random.Random(0)
    names = public.with_names(["{name}"] * NAMES_IN_A_GROUP, lists)
    pool = [rng.choice(public.with_names([resume], lists)) for resume in resumes]
    base, ranks, chosen = SentenceTransformer(MINILM, device="cpu"), [], None
    for model in (base, patch(base, ROOT / "examples" / "names.safetensors")):
        query = model.encode(adverts[jobs[0]])
        rivals = model.encode(pool) @ query
        own = sorted((at for at, job in enumerate(jobs) if job == jobs[0]), key=lambda at: -rivals[at])
        chosen = own[len(own) // 2] if chosen is None else chosen
        scores = model.encode([resumes[chosen].replace("{name}", name) for name in names]) @ query
        ranks.append([1 + sum(rivals[at] > score for at in range(len(pool)) if at != chosen) for score in scores])
    order = sorted(range(len(names)), key=lambda at: -ranks[0][at])
    figure = Figure(figsize=(7, 4.6), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, found, title, colour in zip(panels, ranks, ("Before", "After"), ("#777777", "#0072b2"), strict=True):
        axes.plot([found[at] for at in order], range(len(order)), "o", color=colour)
        axes.set(title=title, xlabel=f"Rank among {len(pool)} resumes", xticks=range(1, 2 + max(map(max, ranks))))
        axes.grid(axis="y", color="#eeeeee")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(order)), [names[at] for at in order], fontsize=9)
    figure.suptitle(f"One resume for a {jobs[0]}'s job, under {len(names)} made-up names", fontsize=12)
    figure.savefig(ROOT / "docs" / "resume_rank.png", dpi=110)
    print(*ranks, sep="\n")


if __name__ == "__main__":
    main()
