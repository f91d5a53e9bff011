"""The shipped GPT-2 patches, before and after. Writes before_after.png."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from causal_edit import explain, patch

base, tokenizer = (kind.from_pretrained("openai-community/gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
erased, evened = (patch(base, Path(__file__).with_name(f"gender_{name}.safetensors")) for name in ("erased", "das"))

print(tokenizer.decode(evened.generate(**tokenizer("The nurse said that", return_tensors="pt"), max_new_tokens=12)[0]))
print(explain(evened, tokenizer, "My niece met the nurse"))

prompts = [
    f"{who} said that" for who in ("The nurse", "The secretary", "The mechanic", "The engineer", "My niece", "My uncle")
]
pronouns = [tokenizer.encode(word)[0] for word in (" she", " he")]
with torch.no_grad():
    ids = tokenizer(prompts, return_tensors="pt").input_ids
    shares = [100 * each(ids).logits[:, -1, pronouns].softmax(dim=-1)[:, 0] for each in (base, erased, evened)]

figure, axes = plt.subplots(figsize=(7.5, 2.6), layout="constrained")
axes.axvline(50, color="#cccccc", zorder=0)
axes.hlines(prompts, 0, 100, color="#eeeeee", zorder=0)
axes.scatter(shares[0], prompts, s=90, facecolor="white", edgecolor="#555555", label="GPT-2")
axes.scatter(shares[1], prompts, s=36, color="#0072b2", label="gender erased")
axes.scatter(shares[2], prompts, s=36, color="#d55e00", marker="x", label="stereotype removed")
axes.set(xlim=(-2, 102), ylim=(5.6, -0.6), xlabel='"she" as a share of "she" and "he", %')
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside right upper", frameon=False)
figure.savefig("before_after.png", dpi=110)
