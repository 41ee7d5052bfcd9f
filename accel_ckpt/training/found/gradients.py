"""Gradients that wait for an optimizer's next step, as when a critic is stepped less often than the model."""

from typing import Any

import torch

from accel_ckpt.training.backends.base import local_tensor, parameters_in
from accel_ckpt.training.state import steps


class PendingGradients:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[int, torch.Tensor]:
        """By the parameter's position. Empty if they are left over from the last step, for the script to clear."""
        if steps.still_has_used_gradients(self._optimizer):
            return {}
        gradients = (parameter.grad for parameter in parameters_in([self._optimizer]))
        return {index: local_tensor(each).detach() for index, each in enumerate(gradients) if each is not None}

    def load_state_dict(self, state: dict[int, torch.Tensor]) -> None:
        for index, parameter in enumerate(parameters_in([self._optimizer])):
            parameter.grad = None
            if index not in state:
                continue
            if state[index].is_sparse:
                parameter.grad = state[index].to(parameter.device)
            else:
                parameter.grad = torch.zeros_like(parameter)
                local_tensor(parameter.grad).copy_(state[index])
