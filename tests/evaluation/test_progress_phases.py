"""The phases and image counts that progress listeners receive."""

import numpy as np
from problems import compute_affine_logits, make_linear_problem

import jaxadv as ja
from jaxadv.progress import Status, listen_to_status, report_count, report_phase


def test_evaluate_reports_every_phase(tmp_path):
    problem, statuses = make_linear_problem(), []
    # A new function is not in the compile cache, so it is traced and compiled.
    model = problem.model.replace(fn=lambda *arguments: compute_affine_logits(*arguments))
    threat = ja.Linf(np.median(problem.compute_distances(ja.Linf)))
    with listen_to_status(statuses.append):
        ja.evaluate(model, problem.to_dataset(), threat, attack=ja.pgd(30), out=tmp_path)
    phases = {status.phase for status in statuses}
    expected = {"Reading the images", "Tracing the model", "Classifying", "Writing the report"}
    assert expected <= phases
    assert any(phase.startswith("Compiling") for phase in phases)
    counts = [s.completed for s in statuses if s.phase.startswith("Running") and s.total == 37]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (0, 37)
    assert len(set(counts)) > 2


def test_report_phase_restores_the_enclosing_status():
    statuses = []
    with listen_to_status(statuses.append), report_phase("outer"):
        report_count(1, 2)
        with report_phase("inner"):
            pass
    assert statuses[1:4] == [Status("outer", 1, 2), Status("inner"), Status("outer", 1, 2)]
