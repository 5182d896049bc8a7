"""The model is compiled separately from the attacks, and the host dispatches the search loop."""

import re
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from problems import compute_affine_logits, make_linear_problem

import jaxadv as ja
from jaxadv.engine.loop_plan import LoopPlan, LoopPlanner, LoopStatus
from jaxadv.runtime.cost import ModelCost
from jaxadv.runtime.devices import Layout

PROBLEM = make_linear_problem(classes=4)
DISTANCES = PROBLEM.compute_distances(ja.Linf)
THREAT = ja.Linf(np.mean(np.sort(DISTANCES)[18:20]))
EXPECTED_SUCCESS = THREAT.radius > DISTANCES
# With two classes, a single signed gradient step is optimal.
BINARY_PROBLEM = make_linear_problem()
EXPECTED_BINARY_SUCCESS = BINARY_PROBLEM.compute_distances(ja.Linf) < THREAT.radius


@pytest.fixture
def read_new_programs(tmp_path):
    """Yield a function that returns and deletes the (name, StableHLO) dumps in `tmp_path`."""

    def read_programs():
        paths = sorted(tmp_path.glob("*_compile.mlir"))
        programs = [(re.search(r"jit_(.+)_compile", p.name)[1], p.read_text()) for p in paths]
        for path in paths:
            path.unlink()
        return programs

    jax.config.update("jax_dump_ir_to", str(tmp_path))
    yield read_programs
    jax.config.update("jax_dump_ir_to", "")


def has_host_callback(programs):
    return any(re.search(r"custom_call @\w*callback", text) for _, text in programs)


def create_tagged_model(tag):
    """Return a model whose forward and backward programs contain the identifying constant `tag`."""
    return PROBLEM.model.replace(fn=lambda p, x: compute_affine_logits(p, x * tag / tag))


def list_tagged_programs(programs, tag):
    return sorted(name for name, text in programs if f"{tag:.6e}" in text)


def test_network_program_count_is_independent_of_stage_count(read_new_programs):
    dataset = PROBLEM.to_dataset()
    ja.evaluate(create_tagged_model(1.25), dataset, THREAT, attack=ja.fgsm())
    assert list_tagged_programs(read_new_programs(), 1.25) == ["backward", "forward"]

    (run,) = ja.evaluate(create_tagged_model(1.75), dataset, THREAT).runs
    np.testing.assert_array_equal(run.success, EXPECTED_SUCCESS)
    assert len(run.stages) >= 4
    assert list_tagged_programs(read_new_programs(), 1.75) == ["backward", "forward"]

    # A different function with different parameter shapes, so that no model program is reused.
    params = np.vsplit(PROBLEM.model.params["weights"], 2), PROBLEM.model.params["bias"]
    other_model = ja.Model(
        lambda p, x: compute_affine_logits({"weights": jnp.vstack(p[0]), "bias": p[1]}, x), params
    )
    (other_run,) = ja.evaluate(other_model, dataset, THREAT).runs
    np.testing.assert_array_equal(other_run.success, run.success)
    assert {name for name, _ in read_new_programs()} == {"weights", "forward", "backward"}


@pytest.mark.parametrize("access", ["gradients", "scores"])
def test_numpy_model_runs_on_the_calling_thread_without_callbacks(read_new_programs, access):
    threads = set()

    def classify_images(images):
        threads.add(threading.current_thread())
        assert np.isfinite(np.asarray(images)).all()
        return compute_affine_logits(PROBLEM.model.params, np.asarray(images))

    result = ja.attack(ja.square(20), classify_images, *PROBLEM[1:], THREAT, access=access)
    assert result.success.any()
    assert threads == {threading.current_thread()}
    assert not has_host_callback(read_new_programs())


def test_untranslated_torch_module_uses_a_callback_only_under_jit(read_new_programs):
    torch = pytest.importorskip("torch", reason="requires PyTorch")

    class DataDependentModule(torch.nn.Module):
        def forward(self, x):
            params = {name: torch.from_numpy(v) for name, v in PROBLEM.model.params.items()}
            return compute_affine_logits(params, x.permute(0, 2, 3, 1)) if x.sum() > -1 else None

    def run_attack(images):
        return ja.attack(ja.pgd(30), module, images, PROBLEM.labels, THREAT).success

    module = DataDependentModule()
    eager_success = run_attack(PROBLEM.images)
    assert eager_success.any()
    assert not has_host_callback(read_new_programs())
    np.testing.assert_array_equal(jax.jit(run_attack)(PROBLEM.images), eager_success)
    assert has_host_callback(read_new_programs())


def test_black_box_exception_propagates_with_its_type():
    def raise_timeout(images):
        raise TimeoutError("The request timed out.")

    with pytest.raises(TimeoutError, match="The request timed out"):
        ja.attack(ja.square(20), raise_timeout, *PROBLEM[1:], THREAT, access="scores")


@pytest.mark.parametrize("inline_steps", [0, 7])
def test_narrowed_and_inlined_loops_match_the_default_loop(monkeypatch, inline_steps):
    expected, plans = PROBLEM.run_attack(ja.pgd(30), THREAT), set()

    def choose_plan(planner, current_plan, status):
        is_narrow = current_plan is not None and status.remaining_count <= 20
        plans.add(plan := LoopPlan(20, inline_steps) if is_narrow else LoopPlan(32, 0))
        return plan

    monkeypatch.setattr(LoopPlanner, "choose_plan", choose_plan)
    actual = PROBLEM.run_attack(ja.pgd(30), THREAT)
    assert len(plans) == 2
    for field in ("success", "images", "backward_passes"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))


def test_planner_recompiles_only_for_a_long_search():
    def choose_plan(cost, image_count, step_count, is_on_host=False):
        planner = LoopPlanner(cost, Layout(1, 32), is_on_host, 1, step_count, ends_early=False)
        return planner.choose_plan(None, LoopStatus(image_count, image_count, 0, 0))

    high_cost = ModelCost(10**7, 3072, flops=10**9, layer_count=20)
    low_cost = ModelCost(10**4, 100)
    assert choose_plan(high_cost, 2, 10) == choose_plan(high_cost, 64, 5000) == LoopPlan(32, 0)
    assert choose_plan(high_cost, 2, 5000) == LoopPlan(8, 0)
    assert not choose_plan(low_cost, 64, 100).inline_steps
    assert choose_plan(low_cost, 64, 10**5).inline_steps
    assert not choose_plan(low_cost, 64, 10**5, is_on_host=True).inline_steps


def test_attack_state_supports_type_promotion_of_a_python_scalar():
    class GrowingStepAttack(ja.Attack):
        def init(self, region, brief, key):
            return region.start, 0

        def update(self, state, observation, region, key):
            step = (state + 0.5) * region.radius * region.steepest(-observation.gradient)
            return region.image + step, state + 0.5

    result = BINARY_PROBLEM.run_attack(GrowingStepAttack(2), THREAT)
    np.testing.assert_array_equal(result.success, EXPECTED_BINARY_SUCCESS)


def test_attack_state_supports_a_prng_key():
    class KeyStateAttack(ja.Attack):
        def init(self, region, brief, key):
            return region.start, key

        def update(self, state, observation, region, key):
            return region.image + region.radius * region.steepest(-observation.gradient), key

    result = BINARY_PROBLEM.run_attack(KeyStateAttack(1), THREAT)
    np.testing.assert_array_equal(result.success, EXPECTED_BINARY_SUCCESS)


@pytest.mark.parametrize("rule_type", ["jvp", "vjp"])
def test_verification_ignores_the_primal_output_of_a_custom_gradient_rule(rule_type):
    if rule_type == "jvp":
        layer = jax.custom_jvp(jnp.positive)  # a JAX function with a user-defined rule
        layer.defjvp(lambda primals, tangents: (-primals[0], tangents[0]))
    else:
        layer = jax.custom_vjp(lambda logits: logits)
        layer.defvjp(lambda logits: (-logits, None), lambda _, cotangent: (cotangent,))
    model = PROBLEM.model.replace(fn=lambda p, x: layer(compute_affine_logits(p, x)))
    result = PROBLEM._replace(model=model).run_attack(ja.pgd(30), THREAT)
    np.testing.assert_array_equal(result.clean_prediction, PROBLEM.labels)
    np.testing.assert_array_equal(result.prediction, model(result.images).argmax(axis=1))


def test_attack_accepts_an_empty_batch_under_jit_and_with_a_warm_up():
    def run_attack(method):
        return make_linear_problem(0).run_attack(method, THREAT).success

    assert jax.jit(run_attack)(ja.pgd()).shape == (0,)
    assert run_attack(ja.Cascade([ja.pgd()], warm_up=ja.fgsm())).shape == (0,)


def test_self_test_keeps_the_warm_up_and_runs_every_applicable_chain():
    weak_attack = ja.pgd(1, relative_step=1e-3)
    chains = [
        ja.Ladder([ja.Stage(weak_attack, only_in=("l2",))], 4),
        ja.Ladder([ja.Stage(weak_attack, only_pace=0.0)], 4),
    ]
    method = ja.Cascade([ja.Stage(weak_attack, mask=False)], warm_up=ja.fgsm(), self_test=chains)
    result = BINARY_PROBLEM.run_attack(method, THREAT)
    np.testing.assert_array_equal(result.success, EXPECTED_BINARY_SUCCESS)
    assert set(np.asarray(result.stage)) == {-1, 1}


def test_perturb_accepts_a_model_that_closes_over_grad_tracers():
    def compute_loss(params):
        images = ja.perturb(
            ja.fgsm(), lambda x: compute_affine_logits(params, x), *PROBLEM[1:], THREAT
        )
        return compute_affine_logits(params, images).sum()

    fixed_images = ja.perturb(ja.fgsm(), *PROBLEM, THREAT)
    params = PROBLEM.model.params
    expected = jax.grad(lambda p: compute_affine_logits(p, fixed_images).sum())(params)
    actual = jax.grad(compute_loss)(params)
    np.testing.assert_allclose(actual["weights"], expected["weights"], rtol=1e-5)
