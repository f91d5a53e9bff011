"""The built-in presets and ordinary text. All of it is model-written."""
