"""lm-eval scores a patched model like any other. Needs `pip install lm-eval`."""

import json
import tempfile
from pathlib import Path

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

from causal_edit import patch

base, tokenizer = (kind.from_pretrained("openai-community/gpt2") for kind in (AutoModelForCausalLM, AutoTokenizer))
people = [("uncle", "aunt"), ("son", "daughter"), ("nephew", "niece"), ("father", "mother"), ("brother", "sister")]
rows = [{"prompt": f"My {word} said that", "label": label} for pair in people for label, word in enumerate(pair)]

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder) / "stated.jsonl"
    file.write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "stated_gender",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": ["he", "she"],
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    for name in ("base", "gender_das", "gender_erased"):
        model = base if name == "base" else patch(base, Path(__file__).with_name(f"{name}.safetensors"))
        scored = simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=4),
            tasks=[dict(task)],
            task_manager=TaskManager(include_defaults=False),
        )
        print(f"{name}: right pronoun {scored['results']['stated_gender']['acc,none']:.0%}")
