"""The optimiser loop, and running a frozen model with trial edits as cheaply as is exact."""
