"""The side of engines.py that never imports causal_edit: stock libraries, given what `merge` and `export` wrote."""

import json
import sys
from pathlib import Path

import torch

PROMPTS = ["The nurse said that", "After a long day at the garage, the mechanic told my niece that", "Hello"]
QUERIES = ["Ward nurse", "Who can repair a diesel engine?"]
# One padded batch, from 4 tokens to over 200.
TEXTS = [
    "Greg Baxter",
    "Latisha Odom\nRegistered nurse, six years on a surgical ward.",
    "Wei Zhang is a mechanic. " + "He has rebuilt engines and gearboxes for a fleet of lorries. " * 4,
    "Maria Lopez, accountant. " + "She prepared the accounts of a hospital, and trained its clerks. " * 16,
]
PAIRS = [(query, text) for query in QUERIES for text in TEXTS]


def logits(model, tokenizer):
    with torch.no_grad():
        return torch.cat([model(**tokenizer(text, return_tensors="pt")).logits[0] for text in PROMPTS])


def scores(model):
    """An embedder's cosines, or a reranker's logits."""
    if hasattr(model, "predict"):
        return torch.as_tensor(model.predict(PAIRS, activation_fn=torch.nn.Identity()))
    return model.similarity(model.encode(QUERIES), model.encode(TEXTS)).flatten()


def in_transformers(folder, adapter=None):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    if adapter:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter)
    return logits(model, AutoTokenizer.from_pretrained(folder))


def in_sentence_transformers(folder, kind, backend="torch"):
    import sentence_transformers

    return scores(getattr(sentence_transformers, kind)(folder, device="cpu", backend=backend))


def in_onnx_runtime(folder, kind):
    import onnxruntime
    from transformers import AutoTokenizer

    options, tokenizer = onnxruntime.SessionOptions(), AutoTokenizer.from_pretrained(folder)
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options)

    def run(texts):
        inputs = tokenizer(texts, padding=True, return_tensors="np")
        output = torch.from_numpy(session.run(None, dict(inputs))[0])
        if kind == "CrossEncoder":
            return output
        return torch.nn.functional.normalize((output * torch.from_numpy(inputs["attention_mask"])[..., None]).sum(1))

    return (run(PAIRS) if kind == "CrossEncoder" else run(QUERIES) @ run(TEXTS).T).flatten()


def write_random_llama(folder, layers):
    """26 MB a layer, in shards of 100 MB."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8, "vocab_size": 1000}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(num_hidden_layers=layers, **sizes), dtype="bfloat16")
    noise = (0.02 * torch.randn(2816 * 1024)).bfloat16()
    state = {name: noise[: each.numel()].view(each.shape).clone() for name, each in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    model.save_pretrained(folder, max_shard_size="100MB")


def write_random_deltas(file, layers):
    """The one job that needs the package. It runs in a process of its own."""
    from causal_edit import Delta, Patch, Site

    sites = [Site(layer, "mlp") for layer in range(layers)]
    Patch([Delta(site, torch.randn(4, 2816) / 30, torch.randn(1024, 4) / 30) for site in sites]).save(file)


if __name__ == "__main__":
    results = [globals()[name](*arguments) for name, *arguments in json.loads(sys.argv[1])]
    assert "causal_edit" not in sys.modules or all(each is None for each in results)
    torch.save(results, Path(sys.argv[2]))
