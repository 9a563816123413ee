"""Random nests of tensors and arrays. The test runs this file as a notebook cell."""

import collections
import random
import warnings

import numpy as np
import torch

TORCH_DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64, torch.bool),
    *(torch.int8, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.float8_e5m2),
]
NUMPY_DTYPES = ["f4", ">f8", "i2", "u8", "?", "c16", "U3", "S2", "M8[s]", "i4,f2", object]


class Box:
    def __init__(self, items):
        self.items = items


class Tagged(torch.Tensor):
    pass


def random_shape(rng: random.Random):
    return [rng.choice([0, 1, 2, 3, 5, 70]) for _ in range(rng.randrange(4))]


def fresh_tensor(rng):
    dtype, shape = rng.choice(TORCH_DTYPES), random_shape(rng)
    generator = torch.Generator().manual_seed(rng.randrange(1000))
    tensor = torch.randint(0, 9, shape, generator=generator).float().to(dtype)
    sort = rng.randrange(9)
    if sort == 0 and dtype is torch.float32:
        return torch.nn.Parameter(tensor, rng.random() < 0.5)
    if sort == 1 and dtype in (torch.float32, torch.int64) and len(shape) == 2:
        with warnings.catch_warnings(action="ignore"):
            return tensor.to_sparse(layout=rng.choice([torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]))
    if sort == 2:
        return torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,), check_invariants=True)
    if sort == 3:
        tagged = tensor.as_subclass(Tagged)
        tagged.tag = rng.random()
        return tagged
    return tensor


def fresh_array(rng):
    shape = random_shape(rng)
    values = np.random.default_rng(rng.randrange(1000)).integers(0, 9, shape)
    array = np.array(values, order=rng.choice("CF")).astype(rng.choice(NUMPY_DTYPES))
    array.flags.writeable = rng.random() < 0.9 or array.dtype == object or not array.size
    return array


def view_of(rng, base):
    if isinstance(base, np.ndarray):
        if not base.ndim or base.dtype == object:
            return base
        return rng.choice([base.T, base[::-1], base[..., 1::2], base[None]])
    if base.layout is not torch.strided or base.requires_grad or not base.dim():
        return base
    views = [base.transpose(0, -1), base[1:], base[..., ::2], base[None].expand(3, *base.shape), base.conj()]
    if base.dtype in (torch.float32, torch.int64) and not base.is_conj():
        views.append(base.numpy())
    return rng.choice(views)


def make_nest(rng, leaves=None, depth=3):
    leaves = [] if leaves is None else leaves
    if depth and rng.random() < 0.8:
        items = [make_nest(rng, leaves, depth - 1) for _ in range(rng.randrange(4))]
        keyed = dict(enumerate(items))
        return rng.choice([items, tuple(items), keyed, collections.OrderedDict(keyed), Box(items)])
    if leaves and rng.random() < 0.4:
        leaves.append(view_of(rng, rng.choice(leaves)))
    else:
        leaves.append(rng.choice([fresh_tensor, fresh_array])(rng))
    return leaves[-1]


def describe(nest):
    """All that can be observed of a nest: values, layouts, identity and shared memory."""
    leaves = []

    def walk(item):
        if isinstance(item, (torch.Tensor, np.ndarray)):
            leaves.append(item)
            return describe_leaf(item)
        items = item.items if isinstance(item, Box) else item.values() if isinstance(item, dict) else item
        return type(item).__name__, [walk(inner) for inner in items]

    described = walk(nest)
    owners = [owner_of(leaf) for leaf in leaves]
    identity = [[other is leaf for other in leaves] for leaf in leaves]
    return described, identity, [owner and owners.index(owner) + 1 for owner in owners]


def owner_of(leaf):
    if isinstance(leaf, np.ndarray) and (not leaf.size or leaf.dtype == object):
        return None
    while isinstance(leaf, np.ndarray) and leaf.base is not None:
        leaf = leaf.base
    if isinstance(leaf, np.ndarray):
        return leaf.ctypes.data
    return leaf.untyped_storage().data_ptr() if leaf.layout is torch.strided and leaf.numel() else None


def describe_leaf(leaf):
    if isinstance(leaf, np.ndarray):
        layout = (leaf.strides, leaf.flags.writeable) if leaf.size and leaf.dtype != object else None
        return leaf.dtype.descr, leaf.shape, layout, leaf.tolist()
    facts = type(leaf).__name__, str(leaf.dtype), str(leaf.layout), tuple(leaf.shape), leaf.requires_grad
    if leaf.layout is not torch.strided:
        coalesced = leaf.is_sparse and leaf.is_coalesced()
        return *facts, coalesced, leaf.to_dense().tolist()
    values = leaf.detach().resolve_conj().tolist() if leaf.is_complex() else leaf.float().tolist()
    return *facts, leaf.stride(), leaf.numel() and leaf.storage_offset(), leaf.is_conj(), vars(leaf), values
