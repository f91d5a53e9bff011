"""What an image-text model does on held-out triples."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from causal_edit.descriptions.contrastive import TripleBatches, rises, similarities, with_purpose_swapped
from causal_edit.edits.clamp import Trial
from causal_edit.engine.runner import Runner
from causal_edit.patches.record import Subspace
from causal_edit.progress import track

LABELS = {
    "preference": "Description outscores caption",
    "retrieval": "Image retrieves its own description",
    "iia": "Interchanging purpose moves the score the right way",
}


@torch.no_grad()
def triple_hits(
    runner: Runner, data: TripleBatches, purpose: Subspace | None, edits: Sequence[Trial] = ()
) -> dict[str, Tensor]:
    """For each measure in `LABELS`, whether each triple met it. IIA needs the subspace, and has two for each."""
    descriptions, images, preferred, moved = [], [], [], []
    for number in track(range(len(data.rows)), "Measuring on held-out triples"):
        batch, shown = data.get(number)
        if purpose is None:
            features, swapped = runner.run(batch, edits), None
        else:
            swap = partial(with_purpose_swapped, batch, purpose.basis.to(runner.device))
            features, swapped = runner.run_and_branch(batch, edits, purpose.site, swap)
        scores = similarities(features, shown)
        preferred.append((scores[0] > scores[1]).cpu())
        descriptions.append(F.normalize(features[: len(shown)], dim=-1).cpu())
        images.append(shown)
        if swapped is not None:
            moved.append((rises(scores, similarities(swapped, shown)) > 0).T.cpu())
    texts = [data.triples[row].description for rows in data.rows for row in rows]
    candidates = torch.cat(descriptions)
    best = torch.cat([(shown @ candidates.T).argmax(dim=1) for shown in images]).tolist()
    retrieved = torch.tensor([texts[found] == text for found, text in zip(best, texts, strict=True)])
    return {"preference": torch.cat(preferred), "retrieval": retrieved, **({"iia": torch.cat(moved)} if moved else {})}
