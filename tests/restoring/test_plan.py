"""A restore's plan is plain data."""

import torch

import statetree as st
from statetree.arrays.jobs import run_jobs
from statetree.live.capture import Scope
from statetree.restoring import reads
from statetree.restoring.match import Matcher
from statetree.restoring.steps import put_back
from statetree.tree.paths import Selection
from tests.training import adam, mlp, snapshot, train, trained
from tests.trees import assert_same


def test_a_plan_changes_nothing_can_be_printed_and_can_be_run_twice(path):
    st.save(saved := trained(lambda: adam(mlp())) | {"step": 3}, path)
    tree = adam(mlp()) | {"step": 0}
    before = snapshot(tree)
    plan = Matcher(Scope(tree).live, Selection(), 0, [(0, 1)], pure=False).plan(tree, st.open(path))
    assert_same(snapshot(tree), before)
    assert "Fill(path=('model', '0.weight'), source=<lazy float32[4, 4]>" in repr(plan)
    assert "<function" not in repr(plan)
    for _ in range(2):
        destinations = reads.allocate(plan)
        planned = reads.plan_reads(destinations)
        assert len(planned) == 4 + 4 * 3
        run_jobs(reads.jobs_of(planned, set()))
        put_back(plan, reads.finish(destinations))
        assert_same(snapshot(tree), snapshot(saved))
        train(tree, range(1))["step"] += 1


def test_a_tie_whose_saved_values_differ_stays_as_it_is_without_strictness(path, recwarn):
    st.save({"a": torch.zeros(2), "b": torch.ones(2), "c": torch.ones(2)}, path)
    tied = torch.full((2,), 7.0)
    found = st.restore({"a": tied, "b": tied, "c": torch.zeros(2)}, path, strict=False)
    assert found["a"] is tied and found["b"] is tied and tied.tolist() == [7, 7]
    assert "is tied to a" in str(recwarn[0].message)
