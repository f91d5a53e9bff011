"""One tool's side of benchmarks/circuits.py, in its own process: `python circuit_workers.py TOOL DATA`.

Each tool gives every head's effect on the logit difference, for each prompt. Each peer has frozen weights, a fused
GELU, a head that computes only the names at the last token, and the source's activations from one pass.
"""

import json
import sys
import time
from pathlib import Path

import torch
from speed_workers import LAST_TOKEN, bridged, costs, gpt2, tuned_gpt2

LAYERS = HEADS = range(12)
HEAD_WIDTH = 64


class Peer:
    def __init__(self, data):
        words, self.answers = torch.tensor(data["answers"]).unique(return_inverse=True)
        self.base, self.source, self.model = torch.tensor(data["base"]), torch.tensor(data["source"]), tuned_gpt2(words)

    def difference(self, logits):
        return -logits[:, -1].gather(1, self.answers.repeat(len(logits) // len(self.answers), 1)).diff()[:, 0]


class TransformerLens(Peer):
    def __init__(self, data):
        super().__init__(data)
        self.model = bridged(self.model)

    def run(self, ids, hooks):
        return self.difference(self.model.run_with_hooks(ids, fwd_hooks=hooks, **LAST_TOKEN))

    def read(self, ids, names, hooks=()):
        seen = {}
        self.run(ids, [*hooks, *((name, lambda x, hook, name=name: seen.update({name: x})) for name in names)])
        return seen

    @staticmethod
    def setting(name, value, head, tokens=slice(None)):
        def put(hidden, hook):
            hidden = hidden.clone()
            hidden[:, tokens, head] = value[:, tokens, head]
            return hidden

        return name, put

    def heads(self):
        names = [f"blocks.{layer}.attn.hook_z" for layer in LAYERS]
        source = self.read(self.source, names)
        return [self.run(self.base, [self.setting(name, source[name], head)]) for name in names for head in HEADS]

    def paths(self, to_logits, to_queries, receivers):
        names = [f"blocks.{layer}.attn.hook_z" for layer in LAYERS]
        queries = [(f"blocks.{layer}.attn.hook_q", head) for layer, head in receivers]
        base, source = self.read(self.base, names), self.read(self.source, names)

        def sending(layer, head):
            held = [self.setting(name, base[name], slice(None)) for name in names]
            return [*held, self.setting(names[layer], source[names[layer]], head, -1)]

        def through_queries(sender):
            received = self.read(self.base, dict(queries), sending(*sender))
            return self.run(self.base, [self.setting(name, received[name], head) for name, head in queries])

        return [*(self.run(self.base, sending(*sender)) for sender in to_logits), *map(through_queries, to_queries)]


class Nnsight(Peer):
    def __init__(self, data):
        from nnsight import NNsight

        super().__init__(data)
        self.model = NNsight(self.model)

    def read(self, ids):
        model, heads, outputs = self.model, [], []
        with model.trace(ids, **LAST_TOKEN):
            for block in model.transformer.h:
                heads.append(block.attn.c_proj.input)
                outputs.append(block.output)
        return heads, outputs

    def run(self, layer, heads, source, below=None):
        """One copy of the prompts for each of `heads`. `below` stands for the blocks under `layer`."""
        model, rows = self.model, len(self.base)
        with model.trace(self.base.repeat(len(heads), 1), **LAST_TOKEN):
            for lower in range(0 if below is None else layer):
                model.transformer.h[lower].skip(below)
            mixed = model.transformer.h[layer].attn.c_proj.input.clone()
            for copy, head in enumerate(heads):
                columns = slice(head * HEAD_WIDTH, (head + 1) * HEAD_WIDTH)
                mixed[copy * rows : (copy + 1) * rows, :, columns] = source[..., columns]
            model.transformer.h[layer].attn.c_proj.input = mixed
            logits = model.lm_head.output.save()
        return self.difference(logits).split(rows)

    def heads(self):
        source = self.read(self.source)[0]
        return [self.run(layer, [head], source[layer])[0] for layer in LAYERS for head in HEADS]


class NnsightByHand(Nnsight):
    """With two of trace()'s own shortcuts written out: lower blocks are skipped, and four heads share a pass."""

    def heads(self):
        source, outputs, scores = self.read(self.source)[0], self.read(self.base)[1], []
        for layer in LAYERS:
            below = outputs[layer - 1].repeat(4, 1, 1) if layer else None
            for first in HEADS[::4]:
                scores += self.run(layer, HEADS[first : first + 4], source[layer], below)
        return scores


class CausalEdit:
    def __init__(self, data):
        from causal_edit import trace

        self.data, self.model, self.trace = data, gpt2(), trace

    def heads(self):
        return list(self.trace(self.model, self.data["base"], self.data["source"], answers=self.data["answers"]).scores)


TOOLS = {
    "causal_edit": CausalEdit,
    "transformer_lens": TransformerLens,
    "nnsight": Nnsight,
    "nnsight_by_hand": NnsightByHand,
}


@torch.no_grad()
def main():
    name, file = sys.argv[1:]
    data = json.loads(Path(file).read_text())
    tool, started = TOOLS[name](data), time.process_time()
    found = {"heads": torch.stack(tool.heads()).tolist(), **costs(started)}
    if hasattr(tool, "paths"):
        found["paths"] = torch.stack(tool.paths(*data["paths"])).tolist()
    print(f"\n{json.dumps(found)}")


if __name__ == "__main__":
    main()
