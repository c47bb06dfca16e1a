"""NumPy arrays as PyTorch's on the GPU, and back, in any element type."""

import numpy as np

import rocroller as rr

DEVICE = "cuda"


def there(x):
    import torch

    if isinstance(x, list):
        return [there(each) for each in x]
    if not isinstance(x, np.ndarray):
        return x
    integers = torch.from_numpy(x.view(f"i{x.itemsize}"))
    return integers.view(getattr(torch, x.dtype.name)).to(DEVICE)


def here(x):
    import torch

    if isinstance(x, tuple):
        return tuple(map(here, x))
    integers = x.view(getattr(torch, f"int{8 * x.element_size()}")).cpu().numpy()
    return integers.view(rr.spec((), x.dtype).dtype.numpy)
