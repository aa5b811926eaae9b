"""Linear layers whose parameters are this rank's share, as plain tensors."""

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from .._fused import Group
from ._functional import Place, column_linear, row_linear
from ._linear import FromLinear, copy_parameter


class _ParallelLinear(FromLinear):
    _split_dim: int  # of the weight

    def __init__(
        self,
        linear: nn.Linear,
        group: Group = None,
        *,
        sequence_parallel: bool = False,
        sequence_dim: int = 0,
    ) -> None:
        """Copies this rank's share of `linear`, which must be equal on all ranks of the group."""
        super().__init__(linear)
        self.place = Place.within(group)
        self.sequence_dim = sequence_dim if sequence_parallel else None
        self.weight = copy_parameter(
            self.place.share(linear.weight, self._split_dim), linear.weight
        )
        splits_bias = linear.bias is not None and self._split_dim == 0
        self.copy_bias(linear.bias, self.place.share(linear.bias, 0) if splits_bias else None)
        self._share_shape = tuple(self.weight.shape)

    def _shares(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias, which a tie or an assignment may have replaced."""
        weight, bias = self.weight, self.bias
        self._check_share("weight", weight, self._share_shape)
        if bias is not None:
            self._check_share("bias", bias, self._share_shape[:1])
        return weight, bias

    def _check_share(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if isinstance(tensor, DTensor) or tensor.shape != shape:
            raise ValueError(
                f"the {name} of a {type(self).__name__} is a {type(tensor).__name__} of shape "
                f"{list(tensor.shape)}; expected this rank's share, a plain tensor of shape "
                f"{list(shape)}"
            )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.place.size}, sequence_dim={self.sequence_dim}"


class ColumnParallelLinear(_ParallelLinear):
    """Computes this rank's share of the output features.

    The input is equal on all ranks or, with `sequence_parallel`, split along `sequence_dim`.
    """

    _split_dim = 0

    def forward(self, input: Tensor) -> Tensor:
        return column_linear(input, *self._shares(), self.place, self.sequence_dim)


class RowParallelLinear(_ParallelLinear):
    """Takes this rank's share of the input features.

    The output is equal on all ranks or, with `sequence_parallel`, split along `sequence_dim`.
    """

    _split_dim = 1

    def forward(self, input: Tensor) -> Tensor:
        return row_linear(input, *self._shares(), self.place, self.sequence_dim)
