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


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({"tensor_mode": "2d"}, "4, 9, 16"),
        ({"tensor_mode": "2.5d", "tensor_depth": 3}, "3, 12, 27"),
        ({"tensor_mode": "3d"}, "8, 27, 64"),
    ],
)
def test_a_tensor_size_that_makes_no_grid_is_refused_with_those_that_do(options, sizes):
    with pytest.raises(cai.UsageError, match=f"tensor=2 is not that; use {sizes}"):
        cai.make_train_step(cai.make_mesh(tensor=2), cai.Strategy(**options))
