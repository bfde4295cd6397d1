"""What all causal language models share: their inputs, positions, head and loss."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from cai_jax.errors import UsageError
from cai_jax.loss import Loss
from cai_jax.models.config import ModelConfig, refuse_unknown
from cai_jax.models.layers import Hidden, Ids, Mask, table
from cai_jax.nn import IGNORED_LABEL, linear_cross_entropy
from cai_jax.nn.attention_pattern import begins_document

type Positions = Int[Array, "#batch length"]

_BATCH_KEYS = ("input_ids", "labels", "segment_ids", "attention_mask")


class CausalLM[Config: ModelConfig](nnx.Module):
    """Maps token ids to logits. A family adds its layers and `decode`."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        def vocabulary() -> nnx.Embed:
            std = config.initializer_range
            return table("vocab", config.vocab_size, config.width, std=std, rngs=rngs)

        self.config = config
        self.embed = vocabulary()
        self.head = None if config.tie_word_embeddings else vocabulary()

    def decode(
        self, ids: Ids, positions: Positions, segment_ids: Ids | None, mask: Mask | None
    ) -> Hidden:
        """Everything before the head, for inputs that have been checked."""
        raise NotImplementedError

    def __call__(
        self, ids: Ids, segment_ids: Ids | None = None, attention_mask: Mask | None = None
    ) -> Float[Array, "batch length vocab"]:
        """The logits of each position's next token.

        Args:
            segment_ids: Each run of equal ids is a document, which sees only itself.
            attention_mask: 0 at padding. The logits at those positions mean nothing.
        """
        return self._output_table.attend(self.hidden_states(ids, segment_ids, attention_mask))

    def hidden_states(
        self, ids: Ids, segment_ids: Ids | None = None, attention_mask: Mask | None = None
    ) -> Hidden:
        """What the head reads, for a head of your own."""
        ids, segment_ids, attention_mask = self._checked(
            ids, segment_ids=segment_ids, attention_mask=attention_mask
        )
        positions = jnp.arange(ids.shape[1])[None]
        if segment_ids is not None:
            starts = jnp.where(begins_document(segment_ids), positions, 0)
            positions = positions - jax.lax.cummax(starts, axis=1)
        return self.decode(ids, positions, segment_ids, attention_mask)

    def loss(
        self, batch: Mapping[str, Any], *, label_smoothing: float = 0.0, z_loss: float = 0.0
    ) -> Loss:
        """The cross-entropy of each next token that is in the same document and is not masked.

        Args:
            batch: `input_ids`, and optionally `segment_ids`, `attention_mask` and `labels`, which
                line up with the ids and are -100 where a token is not to be predicted.
            label_smoothing, z_loss: As in `cai.nn.linear_cross_entropy`.
        """
        if not isinstance(batch, Mapping):
            raise UsageError(f"A batch must be a dict with input_ids, not {type(batch).__name__}.")
        refuse_unknown(batch, _BATCH_KEYS, "a key of a language model's batch")
        ids, labels, segment_ids, mask = self._checked(
            batch.get("input_ids"), **{key: batch.get(key) for key in _BATCH_KEYS[1:]}
        )
        labels = (ids if labels is None else labels).astype(jnp.int32)
        if segment_ids is not None:
            labels = jnp.where(begins_document(segment_ids), IGNORED_LABEL, labels)
        if mask is not None:
            labels = jnp.where(jnp.logical_and(mask, jnp.roll(mask, 1, 1)), labels, IGNORED_LABEL)
        targets = jnp.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED_LABEL)
        hidden = self.hidden_states(ids, segment_ids, mask)
        return linear_cross_entropy(
            hidden,
            self._output_table.embedding[...],
            targets,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
        )

    @property
    def _output_table(self) -> nnx.Embed:
        return self.embed if self.head is None else self.head

    def _checked(self, ids: Any, **per_token: Any) -> list[Any]:
        if ids is None:
            raise UsageError("The batch has no input_ids.")
        given = {"input_ids": ids, **per_token}
        arrays = {name: jnp.asarray(value) for name, value in given.items() if value is not None}
        shape = arrays["input_ids"].shape
        if len(shape) != 2 or 0 in shape:
            raise UsageError(f"input_ids must be [batch, length] and not empty, but is {shape}.")
        for name, array in arrays.items():
            if array.shape != shape:
                raise UsageError(f"{name} must have input_ids' shape {shape}, not {array.shape}.")
            if name != "attention_mask" and not jnp.issubdtype(array.dtype, jnp.integer):
                raise UsageError(f"{name} must hold integers, not {array.dtype}.")
        if (limit := self.config.max_length) is not None and shape[1] > limit:
            raise UsageError(
                f"Rows of {shape[1]} tokens are longer than this model's {limit} positions; "
                "use shorter rows."
            )
        return [arrays.get(name) for name in given]
