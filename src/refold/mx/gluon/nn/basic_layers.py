"""Containers, dense layers, embeddings and normalisations."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from refold.ir.dtypes import FLOAT16
from refold.mx import ndarray
from refold.mx.compat.dtypes import as_dtype
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.gluon.block import Block, HybridBlock
from refold.mx.gluon.nn.activations import Activation
from refold.mx.gluon.parameter import Parameter
from refold.mx.ndarray.conversion import has_numpy
from refold.mx.util import is_np_array

__all__ = [
    "BatchNorm",
    "BatchNormReLU",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "HybridLambda",
    "HybridSequential",
    "InstanceNorm",
    "Lambda",
    "LayerNorm",
    "Sequential",
]


class _Chain(Block):
    """A container that keeps its children in the order that they were added. A slice is a chain of
    the same children."""

    _is_container = True

    def add(self, *blocks: Block) -> None:
        for block in blocks:
            self.register_child(block)

    def _through(self, x: Any, *rest: Any) -> Any:
        """In Gluon 2, a child with several outputs gives the next one as many inputs."""
        inputs = x, *rest
        for block in self._children.values():
            x = block(*inputs)
            inputs = tuple(x) if self._is_numpy and isinstance(x, list | tuple) else (x,)
        return inputs if len(inputs) > 1 else inputs[0]

    def __len__(self) -> int:
        return len(self._children)

    def __getitem__(self, key: int | slice) -> Any:
        chosen = list(self._children.values())[key]
        if not isinstance(key, slice):
            return chosen
        part = type(self)(prefix=self._prefix)
        part.add(*chosen)
        return part


class Sequential(_Chain):
    """Runs each child on the output of the one before."""

    def forward(self, x: Any, *args: Any) -> Any:
        return self._through(x, *args)

    def hybridize(self, active: bool = True, **kwargs: Any) -> None:
        if self._children and all(isinstance(x, HybridBlock) for x in self._children.values()):
            warnings.warn(
                f"each layer of {self.name!r} will be planned alone; as a HybridSequential it "
                "would be one step, which is faster and needs less memory",
                stacklevel=2,
            )
        super().hybridize(active, **kwargs)


class HybridSequential(_Chain, HybridBlock):
    """A `Sequential` that can be hybridized into one graph."""

    def hybrid_forward(self, F: Any, x: Any, *args: Any) -> Any:
        return self._through(x, *args)


def deferred(block: Block, name: str, shape: Any, init: Any, **settings: Any) -> Parameter:
    """Creates a parameter of the block, whose unknown sizes the block's first call will give."""
    return block.params.get(name, shape=shape, init=init, allow_deferred_init=True, **settings)


def activation_of(block: Block, activation: str | None) -> Activation | None:
    with block.name_scope():
        return None if activation is None else Activation(activation, prefix=f"{activation}_")


def mapping(inputs: int, outputs: int) -> str:
    return f"{inputs or None} -> {outputs}"


class Dense(HybridBlock):
    """A fully connected layer with `units` outputs. It reads all the axes after the first or,
    without `flatten`, only the last."""

    def __init__(
        self,
        units: int,
        activation: str | None = None,
        use_bias: bool = True,
        flatten: bool = True,
        dtype: Any = "float32",
        weight_initializer: Any = None,
        bias_initializer: Any = "zeros",
        in_units: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._units, self._in_units, self._flatten = units, in_units, flatten
        self.weight = deferred(self, "weight", (units, in_units), weight_initializer, dtype=dtype)
        self.bias = (
            deferred(self, "bias", (units,), bias_initializer, dtype=dtype) if use_bias else None
        )
        self.act = activation_of(self, activation)

    def hybrid_forward(self, F: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        settings = {"no_bias": bias is None, "num_hidden": self._units, "flatten": self._flatten}
        y = F.FullyConnected(x, weight, bias, name="fwd", **settings)
        return y if self.act is None else self.act(y)

    def __repr__(self) -> str:
        units, inputs = self.weight.shape
        return f"{type(self).__name__}({mapping(inputs, units)}, {self.act or 'linear'})"


class Dropout(HybridBlock):
    """In training, drops the share `rate` of its input. The mask is shared along each of `axes`."""

    def __init__(self, rate: float, axes: Any = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._rate, self._axes = rate, axes

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        if self._rate > 0:
            return F.Dropout(x, p=self._rate, axes=self._axes, name="fwd")
        return F.identity(x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(p = {self._rate}, axes={self._axes})"


class Embedding(HybridBlock):
    """A vector of `output_dim` for each index below `input_dim`."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        dtype: Any = "float32",
        weight_initializer: Any = None,
        sparse_grad: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs = {"input_dim": input_dim, "output_dim": output_dim, "dtype": dtype}
        self._kwargs["sparse_grad"] = sparse_grad
        storage = "row_sparse" if sparse_grad else "default"
        shape = input_dim, output_dim
        self.weight = deferred(
            self, "weight", shape, weight_initializer, dtype=dtype, grad_stype=storage
        )

    def cast(self, dtype: Any) -> None:
        super().cast(dtype)
        self._kwargs["dtype"] = dtype

    def hybrid_forward(self, F: Any, x: Any, weight: Any) -> Any:
        return F.Embedding(x, weight, name="fwd", **self._kwargs)

    def __repr__(self) -> str:
        return "{}({input_dim} -> {output_dim}, {dtype})".format(
            type(self).__name__, **self._kwargs
        )


class Flatten(HybridBlock):
    """Joins all the axes after the first."""

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return F.flatten(x)

    def __repr__(self) -> str:
        return type(self).__name__


class _Norm(HybridBlock):
    """A normalisation with a factor `gamma` and an offset `beta`, each of which may be kept from
    learning."""

    _kwargs: dict[str, Any]

    def _make_affine(
        self, size: int, scale: bool, center: bool, gamma: Any, beta: Any, for_good: bool = False
    ) -> None:
        """Creates `gamma` and `beta`. With `for_good`, one that does not learn cannot be made to by
        a change of `grad_req`."""
        self.gamma, self.beta = (
            deferred(
                self,
                name,
                (size,),
                init,
                grad_req="write" if learns else "null",
                differentiable=learns or not for_good,
            )
            for name, learns, init in (("gamma", scale, gamma), ("beta", center, beta))
        )

    def __repr__(self) -> str:
        channels = (
            {} if "num_groups" in self._kwargs else {"in_channels": self.gamma.shape[0] or None}
        )
        shown = self._kwargs | channels
        return f"{type(self).__name__}({', '.join(f'{k}={x!r}' for k, x in shown.items())})"


class BatchNorm(_Norm):
    """Normalises each channel: in training over the batch, and otherwise by running statistics."""

    def __init__(
        self,
        axis: int = 1,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        use_global_stats: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        running_mean_initializer: Any = "zeros",
        running_variance_initializer: Any = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._kwargs = {"axis": axis, "eps": epsilon, "momentum": momentum, "fix_gamma": not scale}
        self._kwargs["use_global_stats"] = use_global_stats
        if in_channels:
            self.in_channels = in_channels
        self._make_affine(in_channels, scale, center, gamma_initializer, beta_initializer, True)
        self.running_mean, self.running_var = (
            deferred(self, name, (in_channels,), init, grad_req="null", differentiable=False)
            for name, init in (
                ("running_mean", running_mean_initializer),
                ("running_var", running_variance_initializer),
            )
        )

    def cast(self, dtype: Any) -> None:
        """Converts the parameters to `dtype`, except that they stay float32 for float16."""
        super().cast("float32" if as_dtype(dtype) == FLOAT16 else dtype)

    def _operator(self, F: Any) -> Any:
        return F.BatchNorm

    def hybrid_forward(
        self, F: Any, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any
    ) -> Any:
        inputs = x, gamma, beta, running_mean, running_var
        return self._operator(F)(*inputs, name="fwd", **self._kwargs)


_BatchNorm = BatchNorm


class BatchNormReLU(BatchNorm):
    """`BatchNorm`, and then a rectifier."""

    def _operator(self, F: Any) -> Any:
        return F.contrib.BatchNormWithReLU


class LayerNorm(_Norm):
    """Normalises along `axis`."""

    def __init__(
        self,
        axis: int = -1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        in_channels: int = 0,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix, params)
        self._kwargs = {"eps": epsilon, "axis": axis, "center": center, "scale": scale}
        self._axis, self._epsilon = axis, epsilon
        self._make_affine(in_channels, scale, center, gamma_initializer, beta_initializer)

    def hybrid_forward(self, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
        return F.LayerNorm(x, gamma, beta, axis=self._axis, eps=self._epsilon)


class InstanceNorm(_Norm):
    """Normalises each channel of each sample. `axis` is that of the channels."""

    def __init__(
        self,
        axis: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        in_channels: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._axis, self._epsilon = axis, epsilon
        self._kwargs = {"eps": epsilon, "axis": axis, "center": center, "scale": scale}
        self._make_affine(in_channels, scale, center, gamma_initializer, beta_initializer)

    def hybrid_forward(self, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
        def swapped(values: Any) -> Any:
            return values if self._axis == 1 else values.swapaxes(1, self._axis)

        return swapped(F.InstanceNorm(swapped(x), gamma, beta, name="fwd", eps=self._epsilon))


class GroupNorm(_Norm):
    """Normalises each group of channels of each sample. A group has one factor and one offset, or
    in Gluon 2 each channel has."""

    def __init__(
        self,
        num_groups: int = 1,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        prefix: str | None = None,
        params: Any = None,
        in_channels: int = 0,
    ) -> None:
        super().__init__(prefix, params)
        self._is_per_channel = self._is_numpy or in_channels > 0
        self._kwargs = {"eps": epsilon, "num_groups": num_groups, "center": center, "scale": scale}
        self._num_groups, self._epsilon = num_groups, epsilon
        size = in_channels if self._is_per_channel else num_groups
        self._make_affine(size, scale, center, gamma_initializer, beta_initializer)

    def infer_shape(self, *args: Any) -> None:
        if self._is_per_channel:
            self.gamma.shape = self.beta.shape = (args[0].shape[1],)

    def hybrid_forward(self, F: Any, x: Any, gamma: Any, beta: Any) -> Any:
        return F.GroupNorm(x, gamma, beta, num_groups=self._num_groups, eps=self._epsilon)


class _Wrapper(Block):
    """A function, or the name of one, as a layer. A name is looked for in `F` or, for `mx.np`
    arrays, in `mx.np` and `mx.npx`."""

    _runs_users_code = True

    def __init__(self, function: str | Callable[..., Any], prefix: str | None = None) -> None:
        super().__init__(prefix)
        self._function = function
        if isinstance(function, str):
            self._named(ndarray, self._is_numpy)
        elif not callable(function):
            raise InvalidValue(f"expected a function or an operator's name, not {function!r}")

    def _named(self, F: Any, is_numpy: bool) -> Any:
        for namespace in (F.np, F.npx) if is_numpy else (F,):
            if hasattr(namespace, str(self._function)):
                return getattr(namespace, str(self._function))
        raise FailedCheck(f"there is no operator {self._function!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self._function, '__name__', self._function)})"


class Lambda(_Wrapper):
    """A layer that calls `function(*inputs)`."""

    def forward(self, *args: Any) -> Any:
        if isinstance(self._function, str):
            return self._named(ndarray, has_numpy(args))(*args)
        return self._function(*args)


class HybridLambda(_Wrapper, HybridBlock):
    """A layer that calls `function(F, *inputs)` or, as in Gluon 2, `function(*inputs)`."""

    _is_written_for_classic_arrays = False

    def hybrid_forward(self, F: Any, *inputs: Any) -> Any:
        if isinstance(self._function, str):
            return self._named(F, has_numpy(inputs) or is_np_array())(*inputs)
        if (has_numpy(inputs) or is_np_array()) and not _takes_namespace(self._function, inputs):
            return self._function(*inputs)
        return self._function(F, *inputs)


def _takes_namespace(function: Callable[..., Any], inputs: tuple[Any, ...]) -> bool:
    """Returns whether the function's first argument is `F`."""
    signature = inspect.signature(function)
    try:
        signature.bind(*inputs)
    except TypeError:
        return True
    return next(iter(signature.parameters)) == "F"
