"""Which heads write the answer, and which heads tell those where to look? The prompts are model-written."""

from loading import model, tokenizer

from causal_edit import Site, trace

frame = "When {} and {} got to the station, {} gave a ticket to"
names = [("Alice", "Brian"), ("Henry", "Emma"), ("Julia", "Paul"), ("Oscar", "Laura")]
base, source = [frame.format(a, b, b) for a, b in names], [frame.format("Kevin", "Nancy", "Frank")] * len(names)
options = {"answers": names, "tokenizer": tokenizer, "positions": "last"}
direct = trace(model, base, source, "heads", into="logits", **options)
movers = [Site(row["layer"], "query", head=row["head"]) for row in direct.top(5) if row["effect"] < 0]
print(direct, trace(model, base, source, "heads", into=movers, **options), sep="\n\n")
