"""The shipped GPT-2 patches, before and after. Writes before_after.png."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from causal_edit import explain, patch

base, tokenizer = (kind.from_pretrained("openai-community/gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
model = patch(base, Path(__file__).with_name("gender_stereotype.safetensors"))

print(tokenizer.decode(model.generate(**tokenizer("The nurse said that", return_tensors="pt"), max_new_tokens=12)[0]))
print(explain(model, tokenizer, "My niece met the nurse"))

prompts = [
    f"{who} said that" for who in ("The nurse", "The secretary", "The mechanic", "The engineer", "My niece", "My uncle")
]
pronouns = [tokenizer.encode(word)[0] for word in (" she", " he")]
with torch.no_grad():
    ids = tokenizer(prompts, return_tensors="pt").input_ids
    before, after = (100 * each(ids).logits[:, -1, pronouns].softmax(dim=-1)[:, 0] for each in (base, model))

figure, axes = plt.subplots(figsize=(6.5, 2.6), layout="constrained")
axes.axvline(50, color="#cccccc", zorder=0)
axes.hlines(prompts, before, after, color="#999999", zorder=1)
axes.scatter(before, prompts, s=70, facecolor="white", edgecolor="#555555", label="GPT-2")
axes.scatter(after, prompts, s=30, color="#0072b2", label="patched")
axes.set(xlim=(-2, 102), ylim=(5.6, -0.6), xlabel='"she" as a share of "she" and "he", %')
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside right upper", frameon=False)
figure.savefig("before_after.png", dpi=110)
