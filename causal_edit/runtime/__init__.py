"""Applying patches: views, hooks, merging and saving. The only place that registers a hook."""
