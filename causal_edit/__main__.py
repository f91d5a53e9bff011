"""`python -m causal_edit`, which is how `torchrun` and `accelerate launch` start the command line."""

from causal_edit.cli import main

main()
