"""One tool's side of benchmarks/speed.py, in its own process: `python speed_workers.py TOOL JOB DATA [STEPS RATE]`.

Each tool fits a rank-1 subspace at the noun's token of a GPT-2 block's output, in batches of 32. Each peer has its
weights frozen, its source activations computed once, and its head run on the last token only.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

GPT2, LAYERS, BATCH, TIMED_STEPS = "openai-community/gpt2", range(12), 32, 2


def gpt2():
    return AutoModelForCausalLM.from_pretrained(GPT2).eval().requires_grad_(False)


class Peer:
    """A plain training loop, for the peers that have none."""

    def __init__(self, data):
        self.answers, self.column = data["answers"], data["column"]
        self.splits = {
            name: {key: torch.tensor(value) for key, value in part.items()} for name, part in data["encoded"].items()
        }

    def sources(self, layer, ids):
        with torch.no_grad():
            return torch.cat([self.read(layer, part) for part in ids.split(128)])

    def trained(self, layer, data, steps, rate):
        torch.manual_seed(0)
        sources = self.sources(layer, data["source"])
        parameters, logits = self.intervention(layer)
        optimiser, started = torch.optim.Adam(parameters, lr=rate), time.perf_counter()
        for _ in range(steps):
            rows = torch.randperm(len(sources))[:BATCH]
            torch.nn.functional.cross_entropy(logits(data["base"][rows], sources[rows]), data["label"][rows]).backward()
            optimiser.step()
            optimiser.zero_grad()
        return logits, time.perf_counter() - started

    def accuracy(self, layer, logits, split):
        data = self.splits[split]
        with torch.no_grad():
            return (
                (logits(data["base"], self.sources(layer, data["source"])).argmax(dim=1) == data["label"])
                .float()
                .mean()
                .item()
            )

    def step_seconds(self, layer):
        one_batch = {key: value[:BATCH] for key, value in self.splits["train"].items()}
        return self.trained(layer, one_batch, TIMED_STEPS, 0.01)[1] / TIMED_STEPS

    def sweep(self, layers, steps, rate):
        # Steps that see only part of the data need only that part's sources.
        data = {key: value[: max(1, steps) * BATCH] for key, value in self.splits["train"].items()}
        fitted = {layer: self.trained(layer, data, steps, rate)[0] for layer in layers}
        best = max(layers, key=lambda layer: self.accuracy(layer, fitted[layer], "validation"))
        return best, self.accuracy(best, fitted[best], "test")


class Pyvene(Peer):
    def __init__(self, data):
        import pyvene

        super().__init__(data)
        self.model, self.pyvene = gpt2(), pyvene
        self.model.forward = partial(self.model.forward, logits_to_keep=1)
        self.model.config.use_cache = False

    def read(self, layer, ids):
        # A bare hook that ends the pass early is quicker than pyvene's own collection.
        def stop(module, inputs, output):
            raise StopIteration(output[:, self.column])

        with self.model.transformer.h[layer].register_forward_hook(stop):
            try:
                self.model(ids)
            except StopIteration as stopped:
                return stopped.value

    def intervention(self, layer):
        pyvene = self.pyvene
        site = {"layer": layer, "component": "block_output", "low_rank_dimension": 1}
        config = pyvene.IntervenableConfig([site], intervention_types=pyvene.LowRankRotatedSpaceIntervention)
        wrapped = pyvene.IntervenableModel(config, self.model)

        def logits(ids, sources):
            output = wrapped(
                {"input_ids": ids}, source_representations=sources[:, None], unit_locations={"base": self.column}
            )
            return output[1].logits[:, -1, self.answers]

        return list(next(iter(wrapped.interventions.values())).parameters()), logits


class Nnsight(Peer):
    def __init__(self, data):
        from nnsight import NNsight

        super().__init__(data)
        self.model = NNsight(gpt2())

    def read(self, layer, ids):
        with self.model.trace(ids, use_cache=False) as tracer:
            hidden = self.model.transformer.h[layer].output[:, self.column].save()
            tracer.stop()
        return hidden

    def intervention(self, layer):
        raw, model, column, answers = (
            torch.randn(768, 1).div(768**0.5).requires_grad_(),
            self.model,
            self.column,
            self.answers,
        )

        def logits(ids, sources):
            basis = raw / raw.norm()
            with model.trace(ids, use_cache=False, logits_to_keep=1):
                hidden = model.transformer.h[layer].output.clone()
                hidden[:, column] = hidden[:, column] + (sources - hidden[:, column]) @ basis @ basis.T
                model.transformer.h[layer].output = hidden
                output = model.lm_head.output[:, -1, answers].save()
            return output

        return [raw], logits


class TransformerLens(Peer):
    def __init__(self, data):
        from transformer_lens.model_bridge import TransformerBridge
        from transformer_lens.tools.analysis import interchange

        super().__init__(data)
        self.model, self.tools = (
            TransformerBridge.boot_transformers(GPT2, device="cpu").eval().requires_grad_(False),
            interchange,
        )

    def _logits(self, ids):
        return self.model(ids, logits_to_keep=1, use_cache=False)[:, -1, self.answers]

    def _at(self, ids):
        return torch.full((len(ids),), self.column)

    def read(self, layer, ids):
        return self.tools.collect_activations(
            self.model, f"blocks.{layer}.hook_out", ids, self._logits, positions=self._at(ids)
        )

    def trained(self, layer, data, steps, rate):
        hook, at = f"blocks.{layer}.hook_out", self._at(data["base"])
        arguments = self.model, hook, data["base"], data["source"], data["label"], self._logits
        started = time.perf_counter()
        epochs = max(1, steps * BATCH // len(at))
        found = self.tools.fit_das(
            *arguments, rank=1, base_positions=at, source_positions=at, epochs=epochs, batch_size=BATCH, lr=rate
        )
        seconds, swap = time.perf_counter() - started, self.tools.SubspaceInterchange(found.subspace)

        def logits(ids, sources):
            return self.tools.run_with_intervention(
                self.model, hook, swap, ids, sources, self._logits, positions=self._at(ids)
            )

        return logits, seconds

    def step_seconds(self, layer):
        started = time.perf_counter()
        self.sources(layer, self.splits["train"]["source"][:BATCH])  # fit_das does this inside the timed call
        reading = time.perf_counter() - started
        return super().step_seconds(layer) - reading / TIMED_STEPS


class CausalEdit:
    def __init__(self, data):
        from causal_edit import Task, sweep

        self.model, self.column, self.search = gpt2(), data["column"], sweep
        self.task = Task.from_pairs(
            data["pairs"], groups=data["groups"], tokenizer=AutoTokenizer.from_pretrained(GPT2), answers=["he", "she"]
        )
        self.data = None

    def step_seconds(self, layer):
        from dataclasses import replace

        from causal_edit import Site
        from causal_edit.alignment.das import Search
        from causal_edit.alignment.interchanges import Interchanges
        from causal_edit.engine.runner import Runner

        one_batch = replace(self.task, splits={"train": self.task.splits["train"][:BATCH]})
        self.data = self.data or Interchanges(Runner(self.model), one_batch, BATCH)
        search = Search(self.data, Site(layer), self.column)
        start = search.train(search.start({"concept": 1}), 1)  # fills the cache
        started = time.perf_counter()
        search.train(start, TIMED_STEPS)
        return (time.perf_counter() - started) / TIMED_STEPS

    def sweep(self, layers, steps, rate):
        best = self.search(self.model, self.task, layers, positions=self.column, steps=steps, batch_size=BATCH).best
        return best.site.layer, best.iia.value


TOOLS = {"causal_edit": CausalEdit, "pyvene": Pyvene, "transformer_lens": TransformerLens, "nnsight": Nnsight}
STEPS, RATES = (0, 4, 8, 16, 32, 64), (0.03, 0.1, 0.01)


def fewest_steps(tool, layers, goal):
    """The cheapest setting that reaches the goal in these layers, or else the one that comes closest."""
    ours, tried = isinstance(tool, CausalEdit), []
    for steps in STEPS if ours else STEPS[1:]:
        for rate in RATES[:1] if ours else RATES:
            tried.append((tool.sweep(layers, steps, rate)[1], steps, rate))
            if tried[-1][0] >= goal:
                return steps, rate
    return max(tried)[1:]


def main():
    name, job, file, *numbers = sys.argv[1:]
    tool = TOOLS[name](json.loads(Path(file).read_text()))
    if job == "tune":
        result = fewest_steps(tool, list(map(int, numbers[1:] or LAYERS)), float(numbers[0]))
    elif job == "step":
        tool.step_seconds(LAYERS[-1])
        result = [tool.step_seconds(layer) for layer in LAYERS]
    else:
        started = time.perf_counter()
        result = (*tool.sweep(list(LAYERS), int(numbers[0]), float(numbers[1])), time.perf_counter() - started)
    print(f"\n{json.dumps(result)}")


if __name__ == "__main__":
    main()
