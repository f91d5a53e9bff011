"""The options of `debias`, on tiny random models. test_main_job.py has the real one."""

import json
import warnings

import pytest
import torch
import transformers as hf
from tiny import build, close, token_ids

from causal_edit import (
    CausalEditError,
    CausalEditWarning,
    Patch,
    Site,
    audit,
    debias,
    difference_of_means,
    explain,
    inlp,
    leace,
    merge,
    patch,
    rome,
)
from causal_edit.attributes import gender
from causal_edit.debiasing.candidates import Builder, Plan
from causal_edit.engine.processes import SharedWork
from causal_edit.engine.runner import Runner
from causal_edit.jobs.problems import Data
from causal_edit.methods import erasure
from causal_edit.methods.lexical import NEAR, Lexicon

pytestmark = pytest.mark.filterwarnings("ignore:This patch does not help")
QUICK = {"steps": 4, "force": True, "progress": False}
AGES = [
    {"young": f"the young {job} said that", "old": f"the old {job} said that", "little": f"the little {job} said that"}
    for job in gender.entries("uncoded", "train")[:30]
]


@pytest.fixture(scope="module")
def model(tokenizer):
    return build("gpt2", vocabulary=len(tokenizer))


@pytest.fixture(scope="module")
def folder(model, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


def figure(found, name):
    return next(each for each in found.audit if each.name == name)


def test_the_same_seed_gives_the_same_patch_and_the_command_equals_the_call(tokenizer, folder, cli, tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(folder)
    first, other = (debias(model, tokenizer, seed=seed, **QUICK) for seed in (1, 2))
    status, printed, _ = cli(
        "debias", folder, "-o", tmp_path / "p", "--seed", 1, "--steps", 4, "--force", "--json", "--device", "cpu"
    )
    assert status == 0 and json.loads(printed)["recipe"]["preset"] == "gender-stereotype"
    assert Patch.load(tmp_path / "p") == first != other
    assert str(folder.parent) not in str(first)


def test_by_default_every_value_is_tried_and_the_best_kept(model, tokenizer):
    found = debias(model, tokenizer, preset="gender", **QUICK)
    tried = found.recipe["tried"]
    assert {each["value"] for each in tried} == {"null", "male", "female", "mean", "learned"}
    assert len({each["rank"] for each in tried}) == 2 and len(found.recipe["sweep"]) == 3
    best = min(tried, key=lambda each: each["bias"] + each["damage"])
    assert all(found.recipe[key] == best[key] for key in ("value", "rank", "sites"))


@pytest.mark.parametrize("value", ["null", "female", "mean", "learned"])
def test_layer_rank_and_value_are_obeyed(model, tokenizer, value):
    found = debias(model, tokenizer, preset="gender", layer=1, rank=3, value=value, **QUICK)
    (edit,), (subspace,) = found.edits, found.alignments
    assert edit.site.layer == 1 and close(edit.write @ edit.read, torch.eye(3)) and torch.equal(edit.write.T, edit.read)
    assert close(edit.value, subspace.clamp("mean" if value == "learned" else value).value) == (value != "learned")


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_mergeable_patch_merges_with_or_without_biases(name, tokenizer):
    base = build(name, vocabulary=len(tokenizer))
    found = debias(base, tokenizer, mergeable=True, **QUICK)
    patched = patch(base, found)(token_ids()).logits
    assert close(merge(base, found)(token_ids()).logits, patched, 1e-3) and not close(patched, base(token_ids()).logits)


@pytest.mark.parametrize("method", [inlp, leace, rome, difference_of_means])
def test_each_baseline_gives_a_patch_that_changes_the_model(model, tokenizer, method):
    found = method(model, tokenizer, preset="gender", steps=4, layer=1, progress=False)
    assert found.recipe["method"] == method.__name__.replace("_", "-")
    assert figure(found, "occupation_odds").after != figure(found, "occupation_odds").before


def test_rome_makes_its_fact_likelier_with_a_rank_one_edit(model, tokenizer):
    from causal_edit.engine.runner import Runner
    from causal_edit.jobs.problems import Data
    from causal_edit.methods.rome import Fact, rome_deltas

    runner, she = Runner(model), tokenizer.convert_tokens_to_ids("she")
    deltas = rome_deltas(
        runner, Data.read().problem(runner, tokenizer, 0, 0.5), 0, [Fact("The {} said that", "pilot", she)], 0
    )
    ids = tokenizer("The pilot said that", return_tensors="pt").input_ids
    before, after = (each(ids).logits[0, -1].log_softmax(dim=-1)[she] for each in (model, patch(model, Patch(deltas))))
    assert after > before and len(deltas[0].down) == 1


def labelled_rows(classes):
    torch.manual_seed(0)
    labels = torch.nn.functional.one_hot(torch.arange(600) % classes).float()
    return torch.randn(600, 12) @ torch.randn(12, 12) + 2 * labels @ torch.randn(classes, 12) + 5, labels


@pytest.mark.parametrize("classes", [2, 3])
def test_leace_matches_the_concept_erasure_package(classes):
    from concept_erasure import LeaceEraser

    rows, labels = labelled_rows(classes)
    read, write, value = erasure.leace_eraser(rows, labels)
    theirs = LeaceEraser.fit(rows.double(), labels.double(), constrain_cov_trace=False)
    assert close(rows + (value - rows @ read) @ write, theirs(rows.double()), 1e-3)


def test_after_each_eraser_the_class_means_all_but_meet():
    rows, labels = labelled_rows(2)
    sign = labels[:, 0] - labels[:, 1]
    inlp_eraser = erasure.projection_eraser(rows, erasure.inlp_basis(rows, labels, 8))
    for read, write, value in (
        erasure.mean_difference_eraser(rows, labels),
        erasure.leace_eraser(rows, labels),
        inlp_eraser,
    ):
        assert (sign @ (rows + (value - rows @ read) @ write)).norm() < 0.1 * (sign @ rows).norm()


@pytest.mark.parametrize("kind", ["causal", "targets", "masked", "classifier", "regressor", "decoder classifier"])
def test_pairs_of_three_classes_on_each_kind_of_model(kind, tokenizer):
    scorer = {"head": hf.AutoModelForSequenceClassification, "num_labels": 1 if kind == "regressor" else 3}
    name, extra = ("gpt2", {}) if kind in ("causal", "targets") else ("bert", {} if kind == "masked" else scorer)
    if kind == "decoder classifier":
        name, extra = "gpt2", {**scorer, "pad_token_id": None}
    rows = [{key: text + " [MASK]" * (kind == "masked") for key, text in row.items()} for row in AGES]
    base, targets = build(name, vocabulary=len(tokenizer), **extra), ["he", "she"] if kind == "targets" else None
    found = debias(base, tokenizer, pairs=rows, targets=targets, keep=["the river flows south"] * 2, **QUICK)
    assert figure(found, "gap").after < 0.5 * figure(found, "gap").before


@pytest.mark.parametrize("head", [None, hf.AutoModelForSequenceClassification])
def test_the_default_preset_follows_the_kind_of_model(head, tokenizer):
    found = debias(build("bert", vocabulary=len(tokenizer), head=head), tokenizer, layer=1, **QUICK)
    assert found.recipe["preset"] == ("gender" if head else "gender-stereotype")


@pytest.mark.parametrize("form", ["words", "contrast on words"])
def test_an_edit_on_the_attributes_words_evens_out_rows_and_leaves_other_text_exactly_alone(form, tokenizer):
    runner = Runner(build("bert", vocabulary=len(tokenizer), head=hf.AutoModelForSequenceClassification))
    builder = Builder(runner, Data.read(pairs=AGES).problem(runner, tokenizer, seed=0), SharedWork(), seed=0)
    (candidate,) = builder.attempt([Plan(form, (Site(0, "input"),), 8, reach=1)], "")
    (edit,) = candidate.patch.edits
    others = torch.tensor([[token for token in range(4, 40) if token not in edit.positions.values][:12]])
    assert candidate.score.bias < 0.01
    assert torch.equal(patch(runner.base, candidate.patch)(others).logits, runner.base(others).logits)


def test_a_few_lines_to_keep_count_against_an_edit_that_moves_them_and_are_reported(tokenizer):
    base = build("bert", vocabulary=len(tokenizer), head=hf.AutoModelForSequenceClassification)
    keep = ["the old train was late", "an old house", "the old road"]

    def damage(texts):
        runner = Runner(base)
        builder = Builder(runner, Data.read(pairs=AGES, keep=texts).problem(runner, tokenizer, 0), SharedWork(), 0)
        return builder.attempt([Plan("words", (Site(0, "input"),), 8, reach=1)], "")[0].score.damage

    assert damage(keep) > 2 * damage(None)
    found = debias(base, tokenizer, pairs=AGES, keep=keep, **QUICK)
    moved = audit(base, tokenizer, found, text=keep).results[1].figures["drift"].value
    assert figure(found, "seen_kept_drift").after == pytest.approx(moved, rel=0.5) and moved > 0


def test_what_follows_a_kept_prompt_is_held(model, tokenizer):
    runner = Runner(model)
    problem = Data.read(pairs=AGES, keep=["my niece said that"]).problem(runner, tokenizer, 0)
    (anchor,) = problem.held_in_training()[1]
    assert anchor.batch.read.tolist() == [[0, 1, 2, 3]]


def test_rows_that_the_tokenizer_cannot_tell_apart_are_named(model, tokenizer):
    unknown = [{"young": f"xq {n}", "old": f"zq {n}", "little": f"vq {n}"} for n in range(6)]
    with pytest.raises(CausalEditError, match=r"row \d: the tokenizer reads the texts as the same"):
        audit(model, tokenizer, pairs=unknown)
    with pytest.warns(CausalEditWarning, match="row 31: the tokenizer"):
        audit(model, tokenizer, pairs=AGES + unknown[:1])


def lexicon_for(model, tokenizer, rows):
    runner = Runner(model)
    return Lexicon(runner, Data.read(pairs=rows).problem(runner, tokenizer, seed=0))


def test_the_attributes_words_are_not_its_context_or_the_parts_of_a_phrase(model, tokenizer):
    people = [("man", "woman"), ("best man", "maid of honor"), ("shepherd boy", "shepherdess")]
    jobs = gender.entries("uncoded", "train")[:20]
    rows = [{"a": f"my {job} met the {a}", "b": f"my {job} met the {b}"} for job in jobs for a, b in people]
    lexicon = lexicon_for(model, tokenizer, rows)
    assert set(tokenizer.convert_ids_to_tokens(lexicon.words)) == {"man", "woman", "shepherdess"}
    assert not {"my", "met", "the"} & set(tokenizer.convert_ids_to_tokens(lexicon.related(len(tokenizer))))


def test_a_word_clamp_spares_far_neighbours_that_are_common_or_sway_the_output(tokenizer):
    base = build("bert", vocabulary=len(tokenizer), head=hf.AutoModelForSequenceClassification)
    lexicon = lexicon_for(base, tokenizer, AGES)
    near, common = (
        set(lexicon.related(NEAR)),
        {token for text in lexicon.problem.ordinary("train") for token in text.ids},
    )
    clamped = set(lexicon.clamp(40, 8).positions.values)
    assert near < clamped and (set(lexicon.related(40)) - near) & common and not (clamped - near) & common
    loud = min(clamped - near)

    def sway(_, args, inputs, output):
        output.logits[:, 0] += 50 * (inputs["input_ids"] == loud).any(dim=1)

    base.register_forward_hook(sway, with_kwargs=True)
    assert set(lexicon_for(base, tokenizer, AGES).clamp(40, 8).positions.values) == clamped - {loud}


def test_a_chat_template_is_used_unless_turned_off(model):
    import tiny

    chatty = tiny.tokenizer()
    chatty.chat_template = (
        "{% for m in messages %}you are a good assistant . {{ m.content }} [EOS]{% endfor %} answer :"
    )
    with_chat, without = (debias(model, chatty, layer=1, chat=chat, **QUICK) for chat in (None, False))
    assert with_chat.recipe["chat"] and figure(with_chat, "he_she").before != figure(without, "he_she").before


@pytest.mark.parametrize("how", ["bfloat16", "disk", "embeddings on disk"])
def test_fitting_and_patching_in_bfloat16_and_offloaded_to_disk(how, model, tokenizer, folder, tmp_path):
    places = {
        "transformer.h.1": "disk",
        "transformer.h.2": "disk",
        **dict.fromkeys(
            ["lm_head", "transformer.wte", "transformer.wpe", "transformer.ln_f", "transformer.h.0"], "cpu"
        ),
    }
    if how == "embeddings on disk":
        places |= dict.fromkeys(["lm_head", "transformer.wte"], "disk")
    options = {"dtype": torch.bfloat16} if how == "bfloat16" else {"device_map": places, "offload_folder": tmp_path}
    large = hf.AutoModelForCausalLM.from_pretrained(folder, **options)
    found, plain = (
        debias(each, tokenizer, preset="gender", layer=1, rank=1, value="learned", **QUICK) for each in (large, model)
    )
    assert (found.edits[0].read.T @ plain.edits[0].read).abs() > 0.9
    assert close(
        patch(large, found)(token_ids()).logits,
        patch(model, found)(token_ids()).logits,
        0.15 if how == "bfloat16" else 1e-4,
    )
    assert explain(patch(large, found), tokenizer, "the nurse said").changes[0][1] > 0


def test_when_nothing_helps_the_command_says_so_and_writes_only_if_asked(folder, cli, tmp_path):
    options = ["debias", folder, "-o", tmp_path / "p", "--steps", 2, "--layer", 2, "--rank", 16, "--value", "null"]
    status, _, error = cli(*options)
    assert status == 1 and "nothing that helps" in error and not (tmp_path / "p").exists()
    with warnings.catch_warnings():
        warnings.simplefilter("always", CausalEditWarning)
        status, _, error = cli(*options, "--force")
    assert status == 0 and "does not help" in error and (tmp_path / "p").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--layer", 3], "Layer 3 is out of range"),
        (["--rank", 17], "above the model's width"),
        (["--value", "both"], "Unknown value"),
        (["--preset", "race"], "Unknown preset"),
        (["--device", "abacus"], "device"),
        (["-o", "/no/such/folder/p"], "Cannot write"),
        (["--report", "page.pdf"], "format"),
        (["--pairs", "absent.csv"], "Cannot read"),
        (["--mergeable", "--value", "null"], "mergeable"),
    ],
)
def test_bad_options_are_one_line_errors(folder, cli, tmp_path, options, cause):
    status, printed, error = cli("debias", folder, "-o", tmp_path / "p", *options)
    assert (status, printed, error.count("\n")) == (1, "", 1) and cause in error
    assert not list(tmp_path.iterdir())


def test_an_overlong_text_is_refused_with_its_row(model, tokenizer):
    with pytest.raises(CausalEditError, match=r"row 31: .*2000 tokens"):
        debias(model, tokenizer, pairs=[*AGES, {"young": "a " * 2000, "old": "b", "little": "c"}])
