"""Wherever PyTorch's own calls resume a third party's optimizer exactly, so does statetree."""

import random
from collections import Counter

import pytest

pytest.importorskip("pytorch_optimizer")
pytest.importorskip("schedulefree")

from tests.bridges.third_party import OPTIMIZERS, outcomes
from tests.ranks import on_ranks
from tests.versions import needs, torch_from

EXACT = dict.fromkeys(["by_pytorch", "by_checkpoint", "by_file"], "exact")

# Each of these is known for something that torch's own optimizers never do.
NAMED = {
    "plain": "NovoGrad Amos SOAP SCION ScalableShampoo GaLore TRAC SPAM Lookahead SAM FlashAdamW",
    "ddp": "DistributedMuon RACS",
    "fsdp2": "Nero FlashAdamW ScheduleFreeWrapper GaLore",
}


def survey(rank, wrapper, names, folder):
    return {name: outcomes(OPTIMIZERS[name], wrapper, folder / wrapper / name) for name in names}


def worse_than_pytorch(found):
    return {
        name: ways
        for name, ways in found.items()
        if ways and ways["by_pytorch"] == "exact" and set(ways.values()) - {"exact", "drifted"}
    }


def check_sample(rank, wrapper, count, folder):
    named = [f"pytorch_optimizer.{name}" for name in NAMED[wrapper].split()]
    sample = random.Random(wrapper).sample(sorted(OPTIMIZERS.keys() - set(named)), count)
    found = survey(rank, wrapper, named + sample, folder)
    assert worse_than_pytorch(found) == {}
    if torch_from("2.13"):  # older DTensors lack operators that some need
        assert {name: found[name] for name in named} == dict.fromkeys(named, EXACT)


def test_a_sample_resumes_twice_in_one_process(tmp_path):
    check_sample(0, "plain", 10, tmp_path)


@needs(torch_from("2.9"), "FSDP2 that averages gradients over gloo")
def test_a_sample_resumes_twice_under_ddp_and_fsdp2(tmp_path):
    def run(rank):
        check_sample(rank, "ddp", 2, tmp_path)
        check_sample(rank, "fsdp2", 2, tmp_path)

    on_ranks(2, run)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_all_resume_twice_in_one_process_and_under_ddp_and_fsdp2(tmp_path):
    def run(rank):
        return {each: survey(rank, each, OPTIMIZERS, tmp_path) for each in ("ddp", "fsdp2")}

    found = {"plain": survey(0, "plain", OPTIMIZERS, tmp_path)} | on_ranks(2, run, timeout=1700)[0]
    for wrapper, results in found.items():
        ran = {name: ways for name, ways in results.items() if ways}
        exact = Counter(way for ways in ran.values() for way in ways if ways[way] == "exact")
        print(f"{wrapper}: {len(ran)} of {len(results)} train; exact: {dict(exact)}")
        print("  not exact in PyTorch:", [n for n in ran if ran[n]["by_pytorch"] != "exact"])
        print("  replicas drift:", [n for n in ran if "drifted" in ran[n].values()])
        assert len(ran) > 60
    assert {wrapper: worse_than_pytorch(results) for wrapper, results in found.items()} == {
        wrapper: {} for wrapper in found
    }
