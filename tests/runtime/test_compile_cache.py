"""The caches of compiled programs are bounded, and do not keep unreferenced models alive."""

import dataclasses
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from problems import compute_affine_logits, make_linear_problem

import jaxadv as ja
from jaxadv.core.model import ForeignNetwork
from jaxadv.runtime import compile_cache, executor, model_inspection, network

PROBLEM = make_linear_problem(12)
THREAT = ja.Linf(np.median(PROBLEM.compute_distances(ja.Linf)))


@dataclasses.dataclass(frozen=True)
class ValueComparedFunction:
    """A model function that is compared by value, so the caches reference it strongly."""

    def __call__(self, params, images):
        return 2 * compute_affine_logits(params, images)


def run_fgsm(model):
    return ja.attack(ja.fgsm(), model, PROBLEM.images, PROBLEM.labels, THREAT, batch_size=4)


def test_programs_of_a_garbage_collected_model_are_evicted():
    def attack_temporary_model():
        weights = jnp.array(PROBLEM.model.params["weights"])
        run_fgsm(lambda images: images.reshape(len(images), -1) @ weights)
        gc.collect()
        return weakref.ref(weights), len(network._compiled_networks.entries)

    weights_reference, initial_entry_count = attack_temporary_model()
    attack_temporary_model()
    _, final_entry_count = attack_temporary_model()
    assert final_entry_count <= initial_entry_count
    assert weights_reference() is None


def test_clearing_compile_caches_releases_the_model_function():
    fn = ValueComparedFunction()
    run_fgsm(PROBLEM.model.replace(fn=fn))
    fn_reference = weakref.ref(fn)
    del fn
    network._compiled_networks.cache_clear()
    executor._host_programs.cache_clear()
    model_inspection._inspections.cache_clear()
    gc.collect()
    assert fn_reference() is None


def test_cache_evicts_foreign_networks_above_the_byte_limit(monkeypatch):
    class StubNetwork(ForeignNetwork):
        weights: np.ndarray
        network_id: int = struct.field(pytree_node=False)

    monkeypatch.setattr(compile_cache, "MAX_FOREIGN_BYTES", 250)
    cache = compile_cache.CompileCache(64)
    for network_id in range(9):
        for key in "ab":
            stub = StubNetwork(np.zeros(100, np.uint8), network_id)
            cache.get(stub, key, lambda *_, value=network_id: value)
    assert [entry.value for entry in cache.entries.values()] == [7, 7, 8, 8]


def test_jax_clear_caches_invalidates_model_traits():
    config = {"class_count": 2}
    model = ja.Model(lambda _, images: images[:, 0, 0, : config["class_count"]])
    assert ja.predict(model, PROBLEM.images).shape == (12, 2)
    config["class_count"] = 3
    jax.clear_caches()
    assert ja.predict(model, PROBLEM.images).shape == (12, 3)


def test_cache_evicts_the_least_recently_used_program(monkeypatch, count_compiles):
    monkeypatch.setattr(network._compiled_networks, "capacity", 2)
    first, second, third = (ja.as_model(lambda x: x[:, 0, 0]) for _ in range(3))
    for model in (first, second, first, third):
        ja.predict(model, PROBLEM.images)
    for model, expected_count in [(first, 0), (third, 0), (second, 1)]:
        with count_compiles() as compilations:
            ja.predict(model, PROBLEM.images)
        assert len(compilations) == expected_count
