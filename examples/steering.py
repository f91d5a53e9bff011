"""A steering vector, saved, reloaded and applied at two strengths. The texts are model-written."""

from loading import model, tokenizer

from causal_edit import patch, steer

glad = ["What a wonderful, happy day", "I love this delightful place", "They smiled with joy"]
sad = ["What a terrible, miserable day", "I hate this dreadful place", "They wept with grief"]
steer(model, glad, sad, model.config.num_hidden_layers // 2, tokenizer=tokenizer).save("mood.safetensors")
prompt = tokenizer("I opened the door and felt", return_tensors="pt")
for strength in (-0.5, 0.5):
    steered = patch(model, "mood.safetensors", strength=strength)
    print(strength, tokenizer.decode(steered.generate(**prompt, max_new_tokens=15, do_sample=False)[0]))
