"""One attribute on one model: what a fit learns from, and what it is chosen by."""
