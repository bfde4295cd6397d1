"""The memory and traffic of tensor grids, the sequence axis and experts, compiled for H100s."""

import functools

import pytest

import cai_jax as cai
from tests.compiled import GIB, H100Program
from tests.test_compiled import WIDTH, llama, tokens

pytestmark = pytest.mark.h100

DEPTH, ROWS, LENGTH = 4, 16, 1024
STREAM = 2 * ROWS * LENGTH * WIDTH  # bytes
KERNELS = {"kernels": cai.Kernels(prefer_mosaic=True)}


@functools.cache
def on_a_grid(tensor, blocks=DEPTH, **options):
    batch, axes = tokens(ROWS, LENGTH), {"tensor": tensor}
    return H100Program(llama(blocks, vocab_size=256), batch, axes, remat="none", **options)


@pytest.mark.parametrize(("mode", "depth"), [("2d", 1), ("2.5d", 2), ("3d", 2)])
def test_a_grid_has_the_textbooks_memory_and_traffic(mode, depth):
    options = {"tensor_mode": mode} | ({"tensor_depth": depth} if mode == "2.5d" else {})
    devices, alone = 4 * depth, on_a_grid(1)
    program, weight_parts = on_a_grid(devices, **options), 8 if mode == "3d" else 4
    state, whole = (p.compiled.memory_analysis().argument_size_in_bytes for p in (program, alone))
    assert state == pytest.approx(whole / weight_parts, rel=0.01)
    # Two depths cancel the operands that are gathered for a moment.
    kept = program.temporary_bytes - on_a_grid(devices, 2, **options).temporary_bytes
    assert kept < 1.15 * (alone.temporary_bytes - on_a_grid(1, 2).temporary_bytes) / devices

    # Each pair of matmuls exchanges the stream twice each way, and gathers its input again.
    streams = 10 * DEPTH + 5
    if mode == "3d":  # and likewise q, k, v and the output, and the three inner activations
        streams += DEPTH * (2 * (4 + 3 * 4) + (1 + 4)) + 3
    # Weights are gathered twice, and their gradients scattered. 2.5D sums those over its depth.
    weights = 2 * program.parameter_count * (3 + (mode == "2.5d"))
    expected = streams * STREAM / devices + weights / weight_parts
    assert program.received.total() == pytest.approx(expected, rel=0.02)


def test_1d_hides_most_exchanges_behind_its_matmuls_and_adds_none():
    model_fn = llama(2, hidden_size=4096, intermediate_size=8192, num_attention_heads=32)
    program = H100Program(model_fn, tokens(2, 4096), {"tensor": 4}, remat="none")
    exchange = 2 * 2 * 4096 * 4096 * 3 / 4
    for kind, outside_the_blocks in {"all-gather": 2, "reduce-scatter": 1}.items():
        assert program.received[kind] == pytest.approx(
            (8 + outside_the_blocks) * exchange, rel=0.01
        )
        assert program.hidden_bytes(kind) >= 8 * exchange * 3 / 4


@functools.cache
def long_rows(sequence, mode):
    batch, options = tokens(1, 8192 * sequence), {"sequence_mode": mode, "remat": "none"}
    return H100Program(llama(1), batch, {"sequence": sequence}, zero=0, **options, **KERNELS)


@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
def test_memory_follows_a_devices_share_of_the_positions(mode):
    assert long_rows(8, mode).bytes < 1.15 * long_rows(4, mode).bytes


def test_a_ring_passes_keys_and_values_on_while_its_kernels_run():
    program, heads = long_rows(8, "ring"), 2 * 8192 * WIDTH
    # Keys and values go round twice, less a first step that is shared, and their gradients in fp32.
    round_trips, exposed = (13 * 2 + 7 * 4) * heads, (2 + 8) * heads  # going home, and balancing
    assert program.received["collective-permute"] == pytest.approx(round_trips + exposed, rel=0.01)
    assert program.hidden_bytes("collective-permute") >= round_trips
    assert "flash_attention_backward" in program.text


def test_all_to_all_trades_each_head_once_each_way():
    received = long_rows(8, "all_to_all").received
    assert received["all-to-all"] == pytest.approx(8 * 2 * 8192 * WIDTH * 7 / 8, rel=0.01)
    assert received["all-gather"] + received["collective-permute"] < 0.01 * received["all-to-all"]


def test_a_ring_of_packed_rows_compiles_on_cudnn():
    program = H100Program(llama(1), tokens(1, 16384, "segment_ids"), {"sequence": 4}, remat="none")
    assert "__cudnn$fmhaSoftmaxBackward" in program.text


def test_llama3_8b_trains_at_128k_tokens_on_eight_h100s():
    batch = tokens(1, 131072)
    program = H100Program(cai.from_config("llama3-8b"), batch, {"sequence": 8}, remat="full")
    assert program.bytes < 59 * GIB and "__cudnn$fmha" in program.text


def test_tokens_travel_to_the_experts_and_no_expert_travels():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 2048, "vocab_size": 256}
    model_fn = cai.from_config("mixtral-8x7b", num_hidden_layers=1, head_dim=64, **sizes)
    program = H100Program(model_fn, tokens(4, 2048), {"expert": 4}, zero=0, **KERNELS)
    sent = 1.5 * 2 * 2048 * 2 * WIDTH * 3 / 4  # room for each of two choices, to three other ranks
    dense = 2 * (program.parameter_count - 8 * 3 * WIDTH * 2048)
    expected = {"all-to-all": 4 * sent, "all-reduce": 2 * dense * 3 / 4}
    assert program.received == pytest.approx(expected, rel=0.01)
    assert "matmul_grouped_gradient" in program.text


def test_recomputed_experts_keep_nothing_for_each_block():
    def temporary_bytes(depth):
        sizes = {"hidden_size": 256, "intermediate_size": 2048, "vocab_size": 256, "head_dim": 8}
        model_fn = cai.from_config("mixtral-8x7b", num_hidden_layers=depth, **sizes)
        return H100Program(model_fn, tokens(2, 8192), {"expert": 2}, remat="full").temporary_bytes

    inner_activation = 2 * 8192 * 2048 * 2
    assert temporary_bytes(3) - temporary_bytes(2) < inner_activation
