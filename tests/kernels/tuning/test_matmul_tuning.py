"""Tuning, on the emulator with made-up times and a short list of candidates, and on the GPU where there is one."""

import logging

import pytest
import torch

from support.kernels.cuda_kernels import emulated, error, launcher, weights
from tandem.kernels.backends.cuda import CudaKernels
from tandem.kernels.backends.cuda_startup import tune_once
from tandem.kernels.ops.matmul.config import FusedMatmul
from tandem.kernels.ops.matmul.cuda_matrix import CudaMatrix
from tandem.kernels.runtime import cache
from tandem.kernels.runtime.launch import Launcher
from tandem.kernels.tuning import matmul_search, trials
from tandem.kernels.tuning.tuner import Tuner


class NoTimer:
    def warm_up(self, work):
        work()

    def release(self):
        pass


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE", str(tmp_path))


@pytest.fixture
def tune(monkeypatch):
    """Return a function that tunes a new matrix, as if each config took `cost(config, tokens)`."""
    monkeypatch.setattr(matmul_search, "_SPLIT", {tokens: [] for tokens in matmul_search._SPLIT})
    monkeypatch.setattr(
        matmul_search, "_STAGED", {tokens: [(2, 1, 1, 2)] * (tokens in (16, 64)) for tokens in matmul_search._STAGED}
    )
    monkeypatch.setattr(type(emulated().launch), "rings", ("LaneRing",))
    default = CudaMatrix.default_config  # One size of it is enough, and each costs a run of the compiler.
    monkeypatch.setattr(CudaMatrix, "default_config", lambda self, tokens, splits=None: default(self, 1, splits))
    monkeypatch.setattr(
        matmul_search.MatmulConfig, "_replace", lambda self, token_tiles=0, **new: type(self)(**self._asdict() | new)
    )

    def run(cost, seconds=600, setting="a GPU"):
        monkeypatch.setattr(trials.Benchmark, "_time", lambda self, group, trial: cost(*trial))
        matrix = CudaMatrix.stacked(emulated().launch, [weights("Q4_K", 19, 512)[0]])
        Tuner(matrix.launch, setting, seconds, NoTimer).tune([matrix], prefill_tokens=512)
        return matrix

    return run


def favouring_the_new(config, tokens):
    if config is None:
        return 1 if tokens > 256 else 20
    return 10 - config.lean - 2 * (config.kind == "split_k")


def test_the_fastest_configs_are_chosen_and_every_batch_size_keeps_its_bits(tune):
    matrix = tune(favouring_the_new)
    kinds = [matrix.decode_config(tokens).kind for tokens in (1, 8, 16, 64, 65)]
    assert kinds == ["split", "split", "split_k", "split_k", "split"] and matrix.decode_config(1).lean
    assert [matrix.fuses(tokens) for tokens in (64, 200, 257, 5000)] == [True, True, False, False]
    x = torch.randn(70, 512, generator=torch.Generator().manual_seed(0)).half()
    everything, expected = matrix.fused_matmul(x), x.float() @ weights("Q4_K", 19, 512)[1].T
    assert error(everything, expected) < 1e-3
    assert all(matrix.fused_matmul(x[:count]).equal(everything[:count]) for count in (1, 12, 40))
    assert emulated().linear(x, matrix, False).equal(everything)  # A timing never chooses a coarser rounding.


def test_prefetching_is_timed_only_on_gpus_that_can(tune, monkeypatch):
    def cost(config, tokens):
        return 10 + (abs(config.ahead - (4 if tokens == 1 else 1)) if config else 0)

    assert {config.ahead for _, config in tune(cost).decode_choices} == {0}
    monkeypatch.setattr(type(emulated().launch), "rings", ("BulkRing",))
    matrix = tune(cost, setting="a newer GPU")
    assert [matrix.decode_config(tokens).ahead for tokens in (1, 8, 32)] == [4, 1, 1]


def test_a_choice_outlives_a_restart_but_not_a_change_of_gpu(tune):
    first = tune(favouring_the_new)
    again = tune(lambda config, tokens: pytest.fail("timed again"))
    assert (again.decode_choices, again.prefill_choices) == (first.decode_choices, first.prefill_choices)
    other = tune(lambda config, tokens: 3000 + favouring_the_new(config, 1), setting="a GPU where all gains are slight")
    assert {config for _, config in other.decode_choices} == {other.default_config(1)} and not other.fuses(100)


def test_without_time_only_the_defaults_are_tried(tune):
    tried = set()
    matrix = tune(lambda config, tokens: tried.add(config) or 1, seconds=0)
    assert tried == {None, matrix.default_config(1)}


@pytest.mark.parametrize("fault", ["does not compile", "differs from the reference", "its bits depend"])
def test_a_faulty_variant_is_left_out_with_one_warning(tune, monkeypatch, caplog, fault):
    call, build = FusedMatmul.__call__, type(emulated().launch).compile

    def compile_(self, kernel, signature):
        if fault == "does not compile" and "Staged" in kernel.function:
            raise RuntimeError(fault)
        return build(self, kernel, signature)

    def spoiled(self, launch, x):
        factor = {"differs from the reference": 1.01, "its bits depend": 1 + 1e-6}.get(fault, 1)
        return call(self, launch, x) * (factor if self._config.kind == "split_k" else 1)

    monkeypatch.setattr(type(emulated().launch), "compile", compile_)
    monkeypatch.setattr(FusedMatmul, "__call__", spoiled)
    with caplog.at_level(logging.WARNING):
        matrix = tune(favouring_the_new)
    assert {(config.kind, config.lean) for _, config in matrix.decode_choices} == {("split", True)}
    (warning,) = [each for each in caplog.messages if "left out" in each]
    assert fault in warning


def test_a_timing_that_fails_leaves_the_defaults(tune, caplog):
    def cost(config, tokens):
        raise torch.OutOfMemoryError("out of memory")

    matrix = tune(cost)
    assert (matrix.decode_choices, matrix.prefill_choices) == ([], []) and "out of memory" in caplog.text


def test_the_first_value_stored_stays():
    cache.store("tuned", "key", b"first")
    cache.store("tuned", "key", b"second")
    assert cache.stored("tuned", "key") == b"first"


def test_tuning_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("TANDEM_TUNE", "0")
    matrix = emulated().matrix([weights("Q4_K", 16, 256)[0]])
    tune_once(emulated(), 512)
    assert matrix.decode_choices == [] and matrix not in emulated().untuned_matrices
    monkeypatch.setenv("TANDEM_TUNE", "-1")
    with pytest.raises(ValueError, match="TANDEM_TUNE must be"):
        tune_once(emulated(), 512)


@pytest.mark.gpu
def test_tuning_on_a_gpu_leaves_no_variant_out(caplog, monkeypatch):
    monkeypatch.setenv("TANDEM_TUNE", "600")
    kernels, (blocks, dense) = CudaKernels(Launcher(launcher("gpu").device)), weights("Q4_K", 2048, 4096)
    matrix, x = kernels.matrix([blocks]), torch.randn(300, 4096).half()
    tune_once(kernels, 512)
    assert matrix.decode_choices and matrix.prefill_choices and "left out" not in caplog.text
    everything = kernels.linear(x.cuda(), matrix, True)
    assert error(everything, x.float() @ dense.T) < 2e-3
    for count in (1, 8, 9, 20, 32, 64):
        assert kernels.linear(x[:count].cuda(), matrix, True).equal(everything[:count])
    assert error(kernels.linear(x.cuda(), matrix, False), x.float() @ dense.T) < 2e-3
