"""Which heads carry the name of the indirect object? Writes heads.png. The prompts are model-written."""

from loading import model, tokenizer

from causal_edit import trace

frame = "When {} and {} got to the station, {} gave a ticket to"
names = [("Alice", "Brian"), ("Henry", "Emma"), ("Julia", "Paul"), ("Oscar", "Laura")]
base = [frame.format(receiver, giver, giver) for receiver, giver in names]
source = [frame.format(receiver, giver, receiver) for receiver, giver in names]
effects = trace(model, base, source, "heads", answers=names, tokenizer=tokenizer)
effects.plot("heads.png")
print(effects)
