"""Built-in presets, and reading users' tables and images."""
