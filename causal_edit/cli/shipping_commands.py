"""The commands that take a patch to other engines and other people: merge, export and push."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from causal_edit.cli import options as o
from causal_edit.cli.help import with_examples
from causal_edit.errors import printable
from causal_edit.files import check_writable, new_folder

Patches = Annotated[list[str], Argument(metavar="PATCH...", help="Patch files or Hub references.")]
OnePatch = Annotated[str, Argument(metavar="PATCH", help="A patch file or a Hub reference.")]


def merge(
    model: o.Model,
    patches: Patches,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the checkpoint.")],
) -> None:
    """Fold patches into an ordinary checkpoint, for engines that run no hooks."""
    check_writable(output, folder=True)
    from causal_edit.export import merging
    from causal_edit.heads.loading import load_for_head, sentence_transformers_class
    from causal_edit.runtime import applying, loading

    loaded = applying.as_patches(patches)
    o.quiet_loading()
    if sentence_transformers_class(model):  # its folder also holds the pooling, the prompts and the length
        base, extras = load_for_head(model)[0], []
    else:
        base = loading.load_model(model)
        # A model of images needs its processor, which holds the tokenizer if there is one.
        images = hasattr(base.config, "vision_config") or base.main_input_name == "pixel_values"
        extras = [loading.load_processor(model) if images else loading.load_tokenizer(model)]
    with new_folder(output) as folder:
        for part in (merging.merge(base, loaded), *extras):
            part.save_pretrained(str(folder))
    print(f"Wrote {printable(output)}. It loads as the model did, and needs nothing from causal-edit.")


def push(
    patch: OnePatch,
    repo: Annotated[str, Argument(help="owner/name on the Hub. It is created if it is new.")],
    private: Annotated[bool | None, Option("--private/--public", help="For a new repository.")] = None,
    revision: Annotated[str | None, Option(help="The branch to commit to.")] = None,
    token: Annotated[str | None, Option(help="Default: HF_TOKEN, or the one from `hf auth login`.")] = None,
) -> None:
    """Publish a patch and its model card in one commit."""
    from causal_edit.patches.record import Patch

    print(printable(Patch.load(patch, token=token).push_to_hub(repo, private=private, revision=revision, token=token)))


def export(
    model: o.Model,
    patch: OnePatch,
    output: Annotated[Path, Option("--output", "-o", help="A new folder for the adapter.")],
) -> None:
    """Write a patch's low-rank edits as a PEFT LoRA adapter."""
    check_writable(output, folder=True)
    from causal_edit.export.adapters import export_adapter
    from causal_edit.patches.record import Patch

    found = Patch.load(patch)
    export_adapter(o.open_model(model, "cpu", "float32"), found, output)
    print(f"Wrote {printable(output)}. It loads with peft.PeftModel.from_pretrained.")


def register(app: Typer) -> None:
    app.command(**with_examples("merge MODEL names.safetensors -o merged"))(merge)
    app.command(**with_examples("push names.safetensors owner/name --private"))(push)
    app.command(**with_examples("export MODEL names.safetensors -o adapter"))(export)
