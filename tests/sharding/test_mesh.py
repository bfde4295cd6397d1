import jax
import pytest

import cai_jax as cai


def test_data_takes_the_rest_and_tensor_ranks_are_neighbours():
    mesh = cai.make_mesh(tensor=2)
    assert mesh.device_ids.squeeze().tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (mesh.shape["data"], mesh.shape["tensor"]) == (4, 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tensor": 3}, "tensor=3 does not fit 8"),
        ({"data": 2}, "data=2 does not fit 8"),
        ({"tensor": 0}, "at least 1"),
        ({"data": 2.0}, "whole number"),
        ({"devices": 2}, "must be a list"),
    ],
)
def test_a_bad_mesh_is_explained(arguments, message):
    with pytest.raises(cai.UsageError, match=message):
        cai.make_mesh(**arguments)


def test_a_step_refuses_axes_that_it_would_not_use():
    with pytest.raises(cai.UsageError, match="axis 'model'"):
        cai.make_train_step(jax.make_mesh((8,), ("model",)), cai.Strategy())
    with pytest.raises(cai.UsageError, match="expert=2 is not implemented"):
        cai.make_train_step(cai.make_mesh(expert=2), cai.Strategy())
