"""What to ask a model, how to read its answer, and what a good answer is. Nothing here runs an edit."""
