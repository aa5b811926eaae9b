"""PyTorch's tensor-parallel styles can be extended only through their private methods."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import distribute_module
from torch.distributed.tensor.parallel import ParallelStyle


class StyleWithOwnForward(ParallelStyle):
    """Goes before one of PyTorch's styles in the bases, which still places the parameters."""

    _partition_linear_fn: Callable[..., Any]

    def own_forward(self, module: Any, mesh: DeviceMesh) -> Callable[..., Tensor] | None:
        """None leaves the module to PyTorch's style."""
        raise NotImplementedError

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        forward = self.own_forward(module, device_mesh)
        if forward is None:
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]
        module.forward = forward
        return distribute_module(module, device_mesh, self._partition_linear_fn)
