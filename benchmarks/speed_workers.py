"""One tool's side of benchmarks/speed.py, in its own process: `python speed_workers.py TOOL PLAN`.

Each tool fits a rank-1 subspace at the noun's token of every GPT-2 block's output, from the plan's starting bases, on
its batches, with its loss and learning rates. Each peer has frozen weights, a fused GELU, a head that computes two
words at one token, and every layer's source activations from one pass that ends at the noun.
"""

import json
import resource
import sys
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2 = "openai-community/gpt2"
LAST_TOKEN = {"logits_to_keep": 1, "use_cache": False}


def costs(started):
    """Processor time since `started`, and this process's peak memory. On Linux, rusage would count its parent's too."""
    seconds, status = time.process_time() - started, Path("/proc/self/status")
    if not status.exists():
        return {"seconds": seconds, "gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9}
    return {"seconds": seconds, "gigabytes": int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9}


def gpt2(**options):
    return AutoModelForCausalLM.from_pretrained(GPT2, **options).eval().requires_grad_(False)


def tuned_gpt2(words):
    """The same function for these words, at less cost."""
    model = gpt2(activation_function="gelu_pytorch_tanh")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[words], requires_grad=False)
    model.lm_head.out_features = len(words)
    return model


def bridged(model):
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(GPT2, hf_model=model, device="cpu").eval().requires_grad_(False)


def moved(hidden, source, raw):
    basis = raw / raw.norm()
    return hidden + (source - hidden) @ basis @ basis.T


class Peer:
    """A plain training loop around each peer's own way to intervene."""

    def __init__(self, plan):
        self.plan, self.column, self.model = plan, plan["column"], tuned_gpt2(plan["answers"])

    def read(self, ids):
        """Bare hooks, which are quicker than any peer's own collection."""
        seen = []
        hooks = [block.register_forward_hook(lambda _, __, out: seen.append(out[:, -1])) for block in self.blocks()]
        self.model(ids, **LAST_TOKEN)
        for hook in hooks:
            hook.remove()
        return seen

    def blocks(self):
        return self.model.transformer.h

    def swapped(self, hidden, source, raw):
        hidden = hidden.clone()
        hidden[:, self.column] = moved(hidden[:, self.column].clone(), source, raw)
        return hidden

    def sweep(self):
        plan, prompts = self.plan, torch.tensor(self.plan["prompts"])
        targets, fitted = torch.tensor(plan["targets"]), {}
        with torch.no_grad():
            leads, lead_of = prompts[:, : self.column + 1].unique(dim=0, return_inverse=True)
            sources = self.read(leads)

        def run(layer, logits, pairs):
            base, source = torch.tensor(pairs).T
            return logits(prompts[base], sources[layer][lead_of[source]]), targets[source]

        @torch.no_grad()
        def judge(layer, split):
            found, wanted = run(layer, fitted[layer], plan[split])
            iia = (found.argmax(dim=1) == wanted.argmax(dim=1)).float().mean().item()
            return torch.nn.functional.cross_entropy(found, wanted).item(), iia

        for layer, start in zip(plan["layers"], plan["starts"], strict=True):
            raw = torch.tensor(start, requires_grad=True)
            optimiser, fitted[layer] = torch.optim.Adam([raw], betas=plan["betas"]), self.intervention(layer, raw)
            for pairs, rate in zip(plan["batches"], plan["rates"], strict=True):
                optimiser.param_groups[0]["lr"] = rate
                torch.nn.functional.cross_entropy(*run(layer, fitted[layer], pairs)).backward()
                optimiser.step()
                optimiser.zero_grad()
        by_layer = {layer: judge(layer, "validation") for layer in fitted}
        return [iia for _, iia in by_layer.values()], judge(min(by_layer, key=by_layer.get), "test")[1]


class Pyvene(Peer):
    def __init__(self, plan):
        import pyvene

        super().__init__(plan)
        self.pyvene, self.model.config.use_cache = pyvene, False
        self.model.forward = partial(self.model.forward, logits_to_keep=1)

    def intervention(self, layer, raw):
        class RankOne(self.pyvene.TrainableIntervention, self.pyvene.DistributedRepresentationIntervention):
            def forward(self, base, source, subspaces=None, **options):
                return moved(base, source, raw)

        config = self.pyvene.IntervenableConfig([{"layer": layer, "component": "block_output"}], RankOne)
        wrapped, where = self.pyvene.IntervenableModel(config, self.model), {"base": self.column}

        def logits(ids, sources):
            output = wrapped({"input_ids": ids}, source_representations=sources[:, None], unit_locations=where)
            return output[1].logits[:, -1]

        return logits


class Nnsight(Peer):
    def __init__(self, plan):
        from nnsight import NNsight

        super().__init__(plan)
        self.traced = NNsight(self.model)

    def intervention(self, layer, raw):
        def logits(ids, sources):
            model, swapped = self.traced, self.swapped
            with model.trace(ids, **LAST_TOKEN):
                model.transformer.h[layer].output = swapped(model.transformer.h[layer].output, sources, raw)
                output = model.lm_head.output[:, -1].save()
            return output

        return logits


class TransformerLens(Peer):
    def __init__(self, plan):
        super().__init__(plan)
        self.model = bridged(self.model)

    def blocks(self):
        return [block.hook_out for block in self.model.blocks]

    def intervention(self, layer, raw):
        def logits(ids, sources):
            hooks = [(f"blocks.{layer}.hook_out", lambda hidden, hook: self.swapped(hidden, sources, raw))]
            return self.model.run_with_hooks(ids, fwd_hooks=hooks, **LAST_TOKEN)[:, -1]

        return logits


class CausalEdit:
    """The public call. Unlike a peer it must find the starting bases and the targets, and it runs its controls."""

    def __init__(self, plan):
        import scipy.stats  # noqa: F401  # no tool's imports are timed

        from causal_edit import Task, sweep

        self.plan, self.model, self.search = plan, gpt2(), sweep
        options = {"tokenizer": AutoTokenizer.from_pretrained(GPT2), "answers": ["he", "she"]}
        self.task = Task.from_pairs(plan["pairs"], groups=plan["groups"], **options)
        self.options = {"steps": len(plan["batches"]), "prune": False, "batch_size": plan["batch_size"]}

    def sweep(self):
        found = self.search(self.model, self.task, self.plan["layers"], positions=self.plan["column"], **self.options)
        return [row["iia"] for row in found.rows], found.best.iia.value


class Defaults(CausalEdit):
    def __init__(self, plan):
        super().__init__(plan)
        self.options = {}


TOOLS = {
    "causal_edit": CausalEdit,
    "defaults": Defaults,
    "pyvene": Pyvene,
    "transformer_lens": TransformerLens,
    "nnsight": Nnsight,
}


def main():
    name, file = sys.argv[1:]
    tool = TOOLS[name](json.loads(Path(file).read_text()))
    torch.optim.Adam([torch.zeros(1)])  # which imports much of torch
    started = time.process_time()
    by_layer, test = tool.sweep()
    print("\n" + json.dumps({"by_layer": by_layer, "test": test, **costs(started)}))


if __name__ == "__main__":
    main()
