"""For a wrapper whose `state_dict` drops a prefix: DeepSpeed files its parameters under their names as attributes."""

from dataclasses import replace

from accel_ckpt.dtypes import bytes_of
from accel_ckpt.view import ModelView, cast, with_replaced

_SAMPLE = 4096


def under_state_names(view: ModelView) -> ModelView:
    """Each weight once, under its name in the state dict, which under ZeRO-3 is otherwise an empty placeholder's."""
    if not view.is_zero:
        return view
    # `dtypes` has the names in the state dict. A stray is a parameter that the optimizer knows by another name.
    unlisted = {id(tensor) for name, tensor in view.weights.items() if name not in view.dtypes}
    strays = [name for name, tensor in view.weights.items() if id(tensor) in unlisted]
    missing = set(view.missing)

    def is_second_name(stray: str, name: str) -> bool:
        if name not in view.weights:
            return name in missing
        ours, theirs = view.weights[stray], view.weights[name]
        if name not in view.dtypes or ours.shape != theirs.shape:
            return False
        count = min(ours.numel, _SAMPLE)
        return bytes_of(cast(ours, theirs.dtype).read(0, count)) == bytes_of(theirs.read(0, count))

    found = {}
    for stray in strays:
        tails = (stray.split(".", count)[-1] for count in range(1, stray.count(".") + 1))
        if name := next((tail for tail in tails if is_second_name(stray, tail)), None):
            found[stray] = name
    if not found:
        return view
    moved = {name: view.weights[stray] for stray, name in found.items()}
    weights = with_replaced(view.weights, moved)
    for stray in found.keys() - moved.keys():
        del weights[stray]
    learning = {id(view.weights[stray]) for stray in found if stray not in view.frozen}
    frozen = {found.get(name, name) for name in view.frozen}
    return replace(
        view,
        weights=weights,
        frozen={name for name in frozen if id(weights[name]) not in learning},
        missing=[name for name in view.missing if name not in moved],
    )
