"""Running a frozen model quickly, and training edits to it."""
