"""The folders that DeepSpeed's `save_checkpoint` writes, read where DeepSpeed is not imported."""

import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import statetree as st
from statetree.bridges.formats.files import File
from tests.bridges import flat_runs
from tests.bridges.deepspeed import runs
from tests.ranks import on_ranks

pytestmark = runs.INSTALLED

OPTIM = "zero_pp_rank_{}_mp_rank_00_optim_states.pt"


def write(rank, folder):
    from_folder = {}
    for stage in (2, 3):
        run = runs.engine(stage)
        for steps in (range(2), range(2, 3)):
            runs.train(run, steps)
            run.save_checkpoint(folder / f"stage{stage}")
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        weights = get_fp32_state_dict_from_zero_checkpoint(folder / f"stage{stage}")
        from_folder[stage] = weights, runs.train(run, range(3, 5))
    model = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512), nn.Linear(512, 2))
    run = runs.engine(3, model=model, optimizer=lambda m: torch.optim.AdamW(m[:2].parameters()))
    model[1].running_mean += rank
    run.save_checkpoint(folder, "odd", client_state={"epoch": 7})
    return from_folder


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    return folder, on_ranks(2, write, folder)[0]


@pytest.fixture(params=[2, 3])
def run(request, written, tmp_path):
    """A copy of a folder that holds global_step2 and global_step3."""
    return shutil.copytree(written[0] / f"stage{request.param}", tmp_path / f"{request.param}")


def test_a_folder_has_what_zero_to_fp32_gives_and_resumes_without_a_wrapper(written, run):
    weights, losses = written[1][int(run.name)]
    saved = st.open(run / "global_step3")
    loaded = st.load(saved["model"])
    flat_runs.assert_same({name: loaded[name] for name in weights}, dict(weights))
    assert saved.metadata["ds_config"]["zero_optimization"]["stage"] == int(run.name)
    job = {"model": (model := runs.Net(1)), "optim": runs.adamw(model)}
    st.Run(run).restore(job, only=["model", "optim"])
    flat_runs.train(job, [3], runs.batch)
    assert runs.loss(model, 4).item() == pytest.approx(losses[1], rel=1e-6)


def test_a_folder_opens_and_converts_without_deepspeed_or_torch(written, run, tmp_path):
    script = f"""
import sys
sys.modules["deepspeed"] = sys.modules["torch"] = None
import statetree as st
saved = st.open({str(run / "global_step3")!r})
assert saved["global_steps"] == 3
assert saved["optim/state/embed.weight/exp_avg"].shape == (11, 5)
st.save(saved, {str(tmp_path / "ours")!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    row = st.open(tmp_path / "ours")["model/head.weight"][5]
    np.testing.assert_array_equal(row, written[1][int(run.name)][0]["head.weight"][5])


def test_opening_reads_no_array_and_a_row_reads_only_itself(written, monkeypatch):
    counts, read_into = [], File.read_into

    def counted(file, offset, buffer):
        counts.append(memoryview(buffer).nbytes)
        read_into(file, offset, buffer)

    monkeypatch.setattr(File, "read_into", counted)
    weight = st.open(written[0] / "odd")["model/0.weight"]
    assert sum(counts) < weight.spec.nbytes / 8
    weight[300]
    counts.clear()
    weight[301]
    assert sum(counts) == 512 * 4


def test_what_stage_3_kept_by_rank_or_left_out_is_shown_as_that(written):
    saved = st.open(written[0] / "odd")
    assert saved["client_state"] == {"epoch": 7}
    assert [saved["model"]["1.running_mean"][rank][0] for rank in (0, 1)] == [0, 1]
    with pytest.raises(st.MismatchError, match="stage 3 did not save its values"):
        st.restore({"model": {"2.weight": torch.empty(2, 512)}}, saved, only="model/2.weight")


def test_a_folder_that_lacks_a_rank_is_damaged_and_a_run_takes_the_one_before(run):
    (run / "global_step3" / OPTIM.format(1)).unlink()
    with pytest.raises(st.CorruptError, match=r"lacks DeepSpeed's .*optim.* of ranks \[1\]"):
        st.open(run / "global_step3")
    with pytest.warns(UserWarning, match="past damaged steps"):
        assert st.Run(run).restore({"global_steps": 0}, only="global_steps") == {"global_steps": 2}


def test_files_of_two_saves_are_refused(run):
    shutil.copy(run / "global_step2" / OPTIM.format(1), run / "global_step3")
    with pytest.raises(st.CorruptError, match="not of one save"):
        st.open(run / "global_step3")
    shutil.copy(run / "global_step2" / OPTIM.format(1), run / "global_step2" / OPTIM.format(2))
    with pytest.raises(st.CorruptError, match="an earlier save left them"):
        st.open(run / "global_step2")


def test_a_cut_file_is_damaged(run):
    os.truncate(run / "global_step3" / OPTIM.format(1), 2000)
    with pytest.raises(st.CorruptError, match=OPTIM.format(1)):
        st.open(run / "global_step3")


def test_verify_finds_a_flipped_bit_in_a_partition(run):
    st.verify(run / "global_step3")
    file = run / "global_step3" / OPTIM.format(1)
    with zipfile.ZipFile(file) as archive:
        entry = max(
            (e for e in archive.infolist() if "/data/" in e.filename), key=lambda e: e.file_size
        )
        data = archive.read(entry)
    file.write_bytes(file.read_bytes().replace(data, bytes([data[0] ^ 1]) + data[1:]))
    with pytest.raises(st.CorruptError, match="checksum"):
        st.verify(run / "global_step3")


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("layer_00-model_states.pt", "pipeline parallelism"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_other_partitionings_are_refused_by_name(run, name, what):
    (run / "global_step3" / name).touch()
    with pytest.raises(
        st.StateTreeError, match=f"DeepSpeed wrote .*{what}, which is not supported"
    ):
        st.open(run / "global_step3")
