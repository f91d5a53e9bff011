"""DAS on one task of CausalGym (Arora, Jurafsky and Potts 2024), in its own splits. Needs `pip install datasets`."""

from datasets import load_dataset
from loading import model, tokenizer

from causal_edit import Task, sweep

rows = load_dataset("aryaman/causalgym").filter(lambda row: row["task"] == "agr_sv_num_subj-relc")
task = Task.from_rows(rows, columns={"source": "src", "label": "src_label"}, tokenizer=tokenizer)
result = sweep(model, task, positions=["differing", "last"])
result.plot("causalgym.png", measure="log_odds_ratio")
print(result.best)
