"""Where does GPT-2 keep a subject's number? Writes subject_verb.png. Pass --small for a quick run on distilgpt2."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

from causal_edit import SCM, Task, sweep

small = "--small" in sys.argv
name = "distilbert/distilgpt2" if small else "openai-community/gpt2"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)

hypothesis = SCM(
    {
        "noun": ["key", "book", "dog", "car", "pilot", "letter"],
        "plural": [False, True],
        "place": ["door", "table", "bridge", "window"],
    },
    {"subject": lambda noun, plural: noun + "s" * plural, "verb": lambda plural: "are" if plural else "is"},
)
task = Task.from_scm(
    hypothesis,
    "plural",
    "The {subject} near the {place}",
    output="verb",
    tokenizer=tokenizer,
    size=80 if small else 400,
)
result = sweep(model, task, positions=["subject", "near", "place"], steps=4 if small else 40, progress=True)
result.plot("subject_verb.png")
print(result.best)
