"""The example notebook's job, on a run that the stock Hugging Face Trainer wrote."""

import json

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import statetree as st
from statetree.cli import main
from tests.browser import chromium
from tests.view.test_notebook import NOTEBOOK

CULPRIT = "model/model.layers.10.mlp.up_proj.weight"
# As specific as the rule with which JupyterLab aligns the cells of every table.
JUPYTER = "<style>:not(.markdown).output td, :not(.markdown).output th{text-align:right}</style>"


def trainer(folder, **options):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=12, **sizes))
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (16, 4))]
    every = {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "logging_steps": 1}
    args = TrainingArguments(
        folder, max_steps=8, use_cpu=True, metric_for_best_model="loss", learning_rate=0.01, **every
    )
    return Trainer(model, args, train_dataset=data, eval_dataset=data[:2], **options)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    from transformers import TrainerCallback

    class Fault(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 3:  # as embeddings do in healthy training
                model.model.embed_tokens.weight.data *= 2
            if state.global_step > 4:
                model.model.layers[10].mlp.up_proj.weight.data *= 8

    stock = trainer(str(tmp_path_factory.mktemp("stock")), callbacks=[Fault()])
    stock.train()
    return stock


@pytest.fixture
def run(trained):
    return st.Run(trained.args.output_dir)


def test_the_table_and_the_history_have_what_the_trainer_logged(run, trained):
    log = trained.state.log_history
    for name in ("loss", "eval_loss", "grad_norm"):
        truth = [entry[name] for entry in log if name in entry and entry["step"] % 2 == 0]
        assert run.history(name).column("value") == truth and len(truth) == 4
    rows = {int(row.split()[0]): row for row in repr(run).splitlines()[2:]}
    assert [step for step in rows if "best" in rows[step]] == [trained.state.best_global_step]
    assert "checkpoint-8" in rows[8] and f"{log[-2]['eval_loss']:.4g}" in rows[8]


def test_a_step_has_the_whole_state_and_its_folder_the_flat_weights(run, trained):
    step, weights = run.open(), trained.model.state_dict()
    assert list(step) == ["model", "optim", "scheduler", "trainer_state"]
    assert set(st.open(run.path(8))) == set(step["model"]) == set(weights)
    assert torch.equal(step[CULPRIT].to_torch(np.s_[2:]), weights[CULPRIT[6:]][2:])
    assert f"{trained.model.num_parameters():,} parameters" in repr(step)
    assert "12 entries, the last 3 shown" in repr(step)
    with pytest.raises(FileNotFoundError, match=r"holds checkpoint-8.*statetree\.Run"):
        st.open(run.dir)


def test_the_plot_and_the_diff_name_the_fault(run):
    ax = st.plot.norms(run, "model/*.weight")
    labels = {int(label.get_position()[1]): label.get_text() for label in ax.get_yticklabels()}
    image = ax.images[0].get_array()
    assert len(labels) < len(image) and labels[int(image[:, -1].argmax())] == CULPRIT
    layers = [int(label.split(".")[2]) for label in labels.values() if ".layers." in label]
    assert layers == sorted(layers)
    assert CULPRIT in st.plot.histogram(run.open()[CULPRIT]).get_title()
    pyplot.close("all")
    shown = repr(st.diff(run.open(4), run.open(6)))
    assert shown.splitlines()[2].startswith(CULPRIT) and "log_history" not in shown


def test_the_example_notebook_names_the_fault_and_not_a_layer_that_grew_early(run, capsys):
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if "outputs" in cell]
    names = {"st": st, "path": run.dir}
    for cell in cells[1:]:
        exec("".join(cell["source"]), names)
    pyplot.close("all")
    assert capsys.readouterr().out == f"The fault is in {CULPRIT}, and began after step 4.\n"


def test_updates_need_names_which_a_model_gives(run, trained, tmp_path):
    with pytest.raises(ValueError, match="by position"):
        st.plot.norms(run, CULPRIT, "update")
    pyplot.close("all")
    fresh = trainer(str(tmp_path))
    state = {"model": fresh.model, "optim": fresh.create_optimizer()}
    run.restore(state, 6, only=list(state))
    assert st.stats(state, CULPRIT)[0]["update"] > 0
    run.restore(state, only=list(state))
    for ours, theirs in zip(fresh.model.parameters(), trained.model.parameters(), strict=True):
        moments = state["optim"].state[ours], trained.optimizer.state[theirs]
        assert torch.equal(*(moment["exp_avg"] for moment in moments))


def test_the_commands_take_the_output_folder(run, capsys):
    assert main(["ls", run.dir, "--json"]) == 0
    assert all(row["time"] for row in json.loads(capsys.readouterr().out))
    assert main(["stats", run.dir, CULPRIT, "--step", "4", "--sort", "update"]) == 0
    assert "by position" in capsys.readouterr().err
    assert main(["show", run.dir, "trainer_state/log_history"]) == 0
    assert sum("loss=" in line for line in capsys.readouterr().out.splitlines()) == 12


def test_in_a_browser_the_model_is_open_and_paths_are_on_the_left(run):
    html = run.open()._repr_html_() + st.diff(run.open(4), run.open(6), "model")._repr_html_()
    with chromium() as browser:
        page = browser.new_page(offline=True)
        page.set_content(f'<!doctype html>{JUPYTER}<div class="output">{html}</div>')
        assert page.get_by_title("model.layers.0.mlp.up_proj.weight").is_visible()
        assert not page.get_by_text("total_flos").is_visible()
        cell = page.get_by_role("cell", name=CULPRIT)
        assert cell.evaluate("cell => getComputedStyle(cell).textAlign") == "left"
