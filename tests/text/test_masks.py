"""A decoder computes its causal mask from the last key that each row may see."""

import numpy as np
import pytest

from tests.models import Net
from tflrun.bundles import open_model
from tflrun.model import load_file
from tflrun.runtime.options import Options


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("dtype", ["bool", "float16", "float32"])
def test_a_row_sees_the_keys_up_to_its_last(dtype, backend):
    net = Net()
    mask = net.input((1, 1, 3, 40), dtype)
    signature = net.signature({"mask": mask}, {"y": mask})
    content = net.model(mask, signatures={"decode": signature, "prefill": signature})
    options = Options(backend, {}, True, None, 1, "float32", "decode", True)
    options = options._replace(causal_masks=(("decode", "mask"), ("prefill", "mask")))
    last = np.array([0, 17, 39], "int32").reshape(1, 1, 3, 1)
    (made,) = load_file(open_model(content), options).run(last)
    visible = np.arange(40) <= last
    assert made.dtype == dtype
    assert (made[visible] == (dtype == "bool")).all()
    if dtype == "bool":
        assert not made[~visible].any()
    else:
        assert ((made[~visible] < -4e4) & np.isfinite(made[~visible])).all()
