"""Random toy causal models, compiled to networks that keep each variable in a known, randomly rotated subspace."""

import random
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch import nn

from causal_edit import SCM, Site, Task

SITE = Site(path="hidden")


def bits(values, count):
    return ((values.unsqueeze(-1) >> torch.arange(count)) % 2 * 2 - 1).float()


class Network(nn.Module):
    """Looks up the hidden state of an input, then decodes A and B from it and looks up the output."""

    def __init__(self, sizes, states, codes, outputs):
        super().__init__()
        self.hidden = nn.Identity()
        self.sizes = sizes
        for name, tensor in (("states", states), ("codes", codes), ("outputs", outputs)):
            self.register_buffer(name, tensor)

    def forward(self, x):
        s, u, v = x.long().unbind(dim=1)
        hidden = self.hidden(self.states[(s * self.sizes[1] + u) * self.sizes[2] + v])
        belief = (2 * hidden @ self.codes.T).softmax(dim=-1)
        return ((belief.unsqueeze(1) @ self.outputs[s]).squeeze(1) + 1e-9).log()


@dataclass
class Planted:
    scm: SCM
    network: Network
    bases: dict

    @staticmethod
    def encode(values):
        return torch.tensor([values["S"], values["U"], values["V"]], dtype=torch.float32)

    def inputs(self):
        return torch.stack([self.encode(values) for values in self.scm.settings()])

    def task(self, variables="A", size=600):
        return Task.from_scm(self.scm, variables, self.encode, size=size)


def plant(seed, rank, other_rank=1, spare=6, leak=False):
    """S -> A -> Y <- B, with random tables and random further parents. With `leak`, S also reaches Y round the site."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    size_a, size_b = 2**rank, 2**other_rank
    sizes = size_a, rng.randint(2, 4), size_b * rng.randint(1, 2)
    classes = max(size_a, size_b)

    def table(length, below):
        return [rng.randrange(below) for _ in range(length)] if rng.random() < 0.7 else [0] * length

    of_s, of_v, of_a, of_b = (rng.sample(range(n), n) for n in (size_a, sizes[2], classes, classes))
    u_to_a, u_to_b = table(sizes[1], size_a), table(sizes[1], size_b)

    def output(A, B, S=0):
        return (of_a[A] + of_b[B] + (S % 2) * leak) % classes

    equations = {
        "A": lambda S, U: (of_s[S] + u_to_a[U]) % size_a,
        "B": lambda U, V: (of_v[V] + u_to_b[U]) % size_b,
        "Y": (lambda A, B, S: output(A, B, S)) if leak else output,
    }
    scm = SCM(dict(zip("SUV", map(range, sizes), strict=True)), equations)
    runs = [scm.run(values) for values in scm.settings()]
    a, b = (torch.tensor([run[name] for run in runs]) for name in "AB")
    # The spare dimensions are never read, but follow A, so they fool any method that only looks at activations.
    decoy = torch.randn(size_a, spare, generator=generator)[a] + torch.randn(len(runs), spare, generator=generator)
    width = rank + other_rank + spare
    rotation = torch.linalg.qr(torch.randn(width, width, generator=generator)).Q
    joint = torch.cartesian_prod(torch.arange(size_a), torch.arange(size_b))
    codes = torch.cat([bits(joint[:, 0], rank), bits(joint[:, 1], other_rank)], dim=1) @ rotation[: rank + other_rank]
    outputs = torch.tensor([[output(*pair, s) for pair in joint.tolist()] for s in range(size_a)])
    states = torch.cat([bits(a, rank), bits(b, other_rank), decoy], dim=1) @ rotation
    network = Network(sizes, states, codes, nn.functional.one_hot(outputs, classes).float())
    return Planted(scm, network, {"A": rotation[:rank].T, "B": rotation[rank : rank + other_rank].T})


def planted_models(leak=False, most_bits=3):
    ranks = st.integers(1, most_bits), st.integers(1, 2), st.integers(1, 8)
    return st.builds(plant, st.integers(0, 10**6), *ranks, leak=st.just(leak))
