"""Linear layers whose parameters are this rank's share, as plain tensors."""

from torch import Tensor, nn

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

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.place.size}, sequence_dim={self.sequence_dim}"


class ColumnParallelLinear(_ParallelLinear):
    """Computes this rank's share of the output features.

    The input is equal on all ranks or, with `sequence_parallel`, split along `sequence_dim`.
    """

    _split_dim = 0

    def forward(self, input: Tensor) -> Tensor:
        return column_linear(input, self.weight, self.bias, self.place, self.sequence_dim)


class RowParallelLinear(_ParallelLinear):
    """Takes this rank's share of the input features.

    The output is equal on all ranks or, with `sequence_parallel`, split along `sequence_dim`.
    """

    _split_dim = 1

    def forward(self, input: Tensor) -> Tensor:
        return row_linear(input, self.weight, self.bias, self.place, self.sequence_dim)
