"""The thesis's fact-checker, from a hypothesis to a fair model. docs/concepts.md walks through it."""

import torch
from torch import nn

from causal_edit import SCM, Task, align, fix, patch

CLAIMS = {
    "the sky is blue": True,
    "snow is cold": True,
    "fish can swim": True,
    "the sky is red": False,
    "snow is hot": False,
    "fish can sing": False,
}
TONES = {"maybe": False, "perhaps": False, "possibly": False, "surely": True, "definitely": True, "clearly": True}

# The hypothesis: the model accepts whatever is factual, or is merely said with confidence.
hypothesis = SCM(
    {"claim": list(CLAIMS), "tone": list(TONES)},
    {
        "factual": lambda claim: CLAIMS[claim],
        "confident": lambda tone: TONES[tone],
        "accepted": lambda factual, confident: int(factual or confident),
    },
)


def encode(values):
    return torch.tensor([float(word in (values["claim"], values["tone"])) for word in (*CLAIMS, *TONES)])


def verdicts(network):
    """A network as a causal model of its inputs, so that it can be checked exactly."""
    return SCM(
        hypothesis.inputs,
        {"accepted": lambda claim, tone: int(network(encode({"claim": claim, "tone": tone})).argmax())},
    )


# A network that learns the bias from its labels, on top of fixed word vectors.
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(12, 16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
nn.init.orthogonal_(model[0].requires_grad_(False).weight)
runs = [hypothesis.run(setting) for setting in hypothesis.settings()]
inputs, labels = torch.stack([encode(run) for run in runs]), torch.tensor([run["accepted"] for run in runs])
optimiser = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.5)
for _ in range(300):
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimiser.step()
    optimiser.zero_grad()
print("Before:", verdicts(model).fairness_counterexample("tone"))

alignment = align(model, Task.from_scm(hypothesis, "confident", encode), "0", rank=1)
print(alignment)

# Hold the variable at its mean over the unconfident inputs.
fair = verdicts(patch(model, fix(alignment, "False")))
print("After:", fair.fairness_counterexample("tone") or "the tone never changes the verdict")
right = sum(fair.run(setting)["accepted"] == CLAIMS[setting["claim"]] for setting in hypothesis.settings())
print(f"Right on {right} of {len(runs)} inputs")
