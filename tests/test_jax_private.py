"""Fails when JAX moves or changes the private functions that cai_jax/jax_private.py calls."""

import inspect

import jax
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from cai_jax.jax_private import backends_have_started

OPERANDS = "query key value bias q_seqlen kv_seqlen q_offsets kv_offsets page_table_k page_table_v"
OPTIONS = "scale seed dropout_rate variadic_args mask_type layout sliding_window_length"


def parameters(function):
    return " ".join(inspect.signature(function).parameters)


def test_cudnn_attention_signatures():
    assert parameters(cudnn._dot_product_attention_fwd_impl) == f"{OPERANDS} {OPTIONS} is_training"
    assert (
        parameters(cudnn._dot_product_attention_bwd_impl)
        == f"{OPERANDS} activation fwd_output grad_output {OPTIONS}"
    )


def test_backends_report_that_they_have_started():
    jax.devices()
    assert backends_have_started() is True
