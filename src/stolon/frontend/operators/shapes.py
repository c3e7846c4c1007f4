"""Operators that rearrange a tensor's axes."""

from collections.abc import Sequence

from stolon.core.dims import Dim, product
from stolon.frontend.registry import operator
from stolon.ir import ops
from stolon.ir.graph import Value
from stolon.ir.primitive import expect
from stolon.ir.reading import read_dims, read_ints


@operator("Reshape")
def reshape_by_attribute(
    x: Value, *, shape: Sequence[int] = (), consumed_inputs: Sequence[int] = ()
) -> Value:
    return reshape(x, x.builder.sizes(shape))


@operator("Reshape", since=5)
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = read_dims(shape)
    for axis, size in enumerate(sizes[: 0 if allowzero else x.rank]):
        if size != x.shape[axis] and x.builder.assume.equal(size, 0):
            sizes[axis] = x.shape[axis]
    free = [axis for axis, size in enumerate(sizes) if not x.builder.assume.at_most(0, size, likely=True)]
    expect(len(free) <= 1, f"only one size may be negative in {sizes}")
    for axis in free:
        x.builder.assume.require_equal(sizes[axis], -1, "the only negative size is -1")
        sizes[axis] = _remaining_size(x, sizes[:axis] + sizes[axis + 1 :])
    return ops.reshape(x, sizes)


def _remaining_size(x: Value, taken: Sequence[Dim]) -> Dim:
    """Sizes on both sides cancel first, so an empty batch gives the same answer as any other."""
    remaining, divisors = list(x.shape), []
    for size in taken:
        if size in remaining:
            remaining.remove(size)
        else:
            divisors.append(size)
    expect(0 not in divisors, f"-1 could be any size when {x} is reshaped with {list(taken)}")
    return product(remaining) // product(divisors)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    expect(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for {x}")
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes_input: Value | None = None, *, axes: Sequence[int] = ()) -> Value:
    if axes_input is not None:
        axes = read_ints(axes_input)
    if not axes:
        axes = [axis for axis, size in enumerate(x.shape) if x.builder.assume.equal(size, 1)]
    return ops.squeeze(x, *axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Value) -> Value:
    return ops.unsqueeze(x, *read_ints(axes))


@operator("Unsqueeze")
def unsqueeze_by_attribute(x: Value, *, axes: Sequence[int]) -> Value:
    return ops.unsqueeze(x, *axes)


@operator("ExpandDims", domain="com.microsoft")
def expand_dims(x: Value, axis: Value) -> Value:
    return unsqueeze(x, ops.reshape(axis, ()))


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return ops.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, x.builder.broadcast_shape(x.shape, tuple(read_dims(shape))))


@operator("Tile", since=6)
def tile(x: Value, repeats: Value) -> Value:
    counts = read_dims(repeats)
    expect(len(counts) == x.rank, f"{x} needs {x.rank} repeat counts, got {len(counts)}")
    pairs = list(zip(counts, x.shape, strict=True))
    copies = ops.broadcast_to(ops.unsqueeze(x, *range(0, 2 * x.rank, 2)), [n for pair in pairs for n in pair])
    return ops.reshape(copies, [count * size for count, size in pairs])


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        parts, order = [blocksize, blocksize, channels], (0, 3, 4, 1, 5, 2)
    else:
        parts, order = [channels, blocksize, blocksize], (0, 1, 4, 2, 5, 3)
    blocks = ops.transpose(ops.reshape(x, (batch, *parts, height, width)), order)
    return ops.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, channels, rows, columns = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    blocks = ops.reshape(x, (batch, channels, rows, blocksize, columns, blocksize))
    blocks = ops.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return ops.reshape(blocks, (batch, channels * blocksize**2, rows, columns))


def _check_blocks(x: Value, blocksize: int, mode: str) -> None:
    expect(x.rank == 4, f"needs a batch of images, got {x}")
    expect(blocksize > 0, "the block size must be positive")
    expect(mode in ("DCR", "CRD"), f"the mode is DCR or CRD, not {mode!r}")
