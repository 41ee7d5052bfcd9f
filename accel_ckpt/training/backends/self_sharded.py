"""A model whose parameters were DTensors before Accelerate saw it: by `tp_plan`, `DistributedConfig` or the user."""

from typing import Any

from torch.distributed.tensor import DTensor

from accel_ckpt.training.backends.fsdp.version2 import Fsdp2Backend
from accel_ckpt.training.backends.wrappers import is_engine
from accel_ckpt.training.runtime import Runtime


class SelfShardedBackend(Fsdp2Backend):
    """Stock cannot save it. It gets the files of FSDP's sharded state dict, so that either resumes from the other."""

    layout = "DTensor shards"

    @classmethod
    def claims(cls, held: Any, is_prepared: bool, runtime: Runtime) -> bool:
        """After a forward pass alone, FSDP2 may show gathered parameters in the place of all its DTensors."""
        if is_engine(held) or (runtime.fsdp_files and super().claims(held, is_prepared, runtime)):
            return False
        is_split = any(isinstance(parameter, DTensor) for parameter in held.parameters())
        return is_split or super().claims(held, is_prepared, runtime)

    def _writes_shards(self) -> bool:
        return True
