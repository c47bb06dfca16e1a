"""A model under the back end, on a chip with no matrix unit."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from support.compiled import compiled, planned  # noqa: E402
from support.models import error, in_float32, random_model  # noqa: E402


@pytest.mark.slow
def test_llama_leaves_no_product_to_pytorch():
    model, ids = random_model("llama", num_hidden_layers=1), torch.arange(3, 12)[None]
    with torch.no_grad(), planned() as plans:
        found = compiled(model, "cpu", "gfx1030")(ids).logits
        eager, exact = model(ids).logits, in_float32(model)(ids).logits
    assert not plans.left and any(step.command.products for step in plans.kernels)
    assert error(found, exact) <= 1.1 * error(eager, exact)
