"""Does an MLP that computes (W == X) == (Y == Z) hold the two inner equalities? Pass --small for a quick, rough run."""

import sys

import torch
from torch import nn

from causal_edit import SCM, Task, align

SIZE, OBJECTS = 4, 1000
# Objects are random vectors. The network is trained on others, so every object here is new to it.
VECTORS = torch.rand(OBJECTS, SIZE, generator=torch.Generator().manual_seed(0)) * 2 - 1
# A step of 0 makes a pair equal, and is as likely as all other steps together.
STEP = {0: OBJECTS - 1, **dict.fromkeys(range(1, OBJECTS), 1)}

hypothesis = SCM(
    {"W": range(OBJECTS), "to_X": STEP, "Y": range(OBJECTS), "to_Z": STEP},
    {
        "X": lambda W, to_X: (W + to_X) % OBJECTS,
        "Z": lambda Y, to_Z: (Y + to_Z) % OBJECTS,
        "left": lambda W, X: W == X,
        "right": lambda Y, Z: Y == Z,
        "output": lambda left, right: int(left == right),
    },
)


def trained_network(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4 * SIZE, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, steps)
    for _ in range(steps):
        objects, equal = torch.rand(512, 2, 2, SIZE) * 2 - 1, torch.rand(512, 2) < 0.5
        objects[:, :, 1] = torch.where(equal.unsqueeze(-1), objects[:, :, 0], objects[:, :, 1])
        nn.functional.cross_entropy(model(objects.flatten(1)), (equal[:, 0] == equal[:, 1]).long()).backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return model


def run(small=False):
    model = trained_network(600 if small else 4000)
    task = Task.from_scm(
        hypothesis,
        ["left", "right"],
        lambda v: VECTORS[[v[name] for name in "WXYZ"]].flatten(),
        size=1000 if small else 10_000,
    )
    # The site is the first layer's output, before its ReLU.
    return model, task, align(model, task, "0", rank=8, steps=300 if small else 2000, batch_size=256)


if __name__ == "__main__":
    print(run("--small" in sys.argv)[2])
