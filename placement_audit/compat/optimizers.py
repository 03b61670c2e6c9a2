"""Read and build the state of Keras's three generations of optimizers: legacy, Keras 2's newer ones, and Keras 3's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from placement_audit.compat.keras import adapter_for
from placement_audit.compat.tensorflow import tf
from placement_audit.compat.types import Optimizer, Weight, is_a, is_framework_class
from placement_audit.compat.variables import storage, unique_id

_MaybeOptimizer = TypeVar("_MaybeOptimizer", bound=Optimizer | None)

BUILD_METHODS = ("build", "_create_all_weights")  # where an optimizer makes its slots


def unwrapped(optimizer: _MaybeOptimizer) -> _MaybeOptimizer:
    """The optimizer inside the wrapper that mixed precision adds."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def optimizer_name(optimizer: Optimizer | None) -> str | None:
    if optimizer is None:
        return None
    cls = type(unwrapped(optimizer))
    return f"legacy.{cls.__name__}" if is_framework_class(cls) and ".legacy." in cls.__module__ else cls.__name__


def learning_rate(optimizer: Optimizer) -> Any:
    """The schedule or function if there is one; `optimizer.learning_rate` gives only its present value."""
    rate = optimizer._hyper["learning_rate"] if hasattr(optimizer, "_hyper") else optimizer._learning_rate
    return rate if callable(rate) else float(f"{float(rate.numpy() if hasattr(rate, 'numpy') else rate):.7g}")


def schedule_attribute(optimizer: Optimizer) -> str:
    """The attribute that holds the learning rate's schedule, for code that is shown to the user."""
    return "learning_rate" if is_legacy(optimizer) else "_learning_rate"


# The attribute of a Keras 2 optimizer that holds what its legacy counterpart calls by each name.
_LEGACY_SLOTS = {
    "m": ("_momentums", "_m"),
    "v": ("_velocities", "_u"),
    "vhat": ("_velocity_hats",),
    "momentum": ("momentums", "_momentums"),
    "rms": ("_velocities",),
    "mg": ("_average_gradients",),
    "accumulator": ("_accumulators",),
    "linear": ("_linears",),
    "accum_grad": ("_accumulated_grads",),
    "accum_var": ("_accumulated_delta_vars",),
}


def is_legacy(optimizer: object) -> bool:
    return is_a(optimizer, "OptimizerV2")


def slots_of(optimizer: Optimizer, weight: Weight) -> dict[str, Weight]:
    """The optimizer's state for one weight, by the attribute names that a non-legacy optimizer uses."""
    if is_legacy(optimizer):
        slots = optimizer._slots.get(unique_id(storage(weight)), {})
        return {alias: slot for name, slot in slots.items() for alias in _LEGACY_SLOTS.get(name, (name,))}
    return slot_lookup(optimizer)(weight)


def slot_lookup(optimizer: Optimizer) -> Callable[[Weight], dict[str, Weight]]:
    """`slots_of` for many weights of a built, non-legacy optimizer."""
    positions = getattr(optimizer, "_index_dict", None) or getattr(optimizer, "_trainable_variables_indices", {})
    ignored = ("_variables", "_trainable_variables", "_self_unconditional_checkpoint_dependencies")
    lists = {  # the attributes that hold a slot for every weight
        name: slots
        for name, slots in vars(optimizer).items()
        if name not in ignored and isinstance(slots, list) and len(slots) == len(positions)
        if all(slot is None or isinstance(storage(slot), tf.Variable) for slot in slots)
    }

    def lookup(weight: Weight) -> dict[str, Weight]:
        position = positions.get(unique_id(storage(weight)))
        if position is None:
            return {}
        return {name: slot for name, slots in lists.items() if (slot := slots[position]) is not None}

    return lookup


def build_optimizer(optimizer: Optimizer, weights: list[Weight]) -> None:
    if adapter_for(optimizer).major == 2:
        optimizer = unwrapped(optimizer)  # its wrapper makes its own state at once
    if is_legacy(optimizer):
        optimizer._create_all_weights(weights)
    else:
        optimizer.build(weights)


def loss_scale_state(optimizer: Any) -> list[Weight]:
    """The scale, and the count of steps towards its next doubling. Empty without dynamic loss scaling."""
    if adapter_for(optimizer).major == 3:
        return [optimizer.dynamic_scale, optimizer.step_counter] if hasattr(optimizer, "dynamic_scale") else []
    scale = vars(optimizer).get("_loss_scale")
    return [scale.current_loss_scale, scale.counter] if scale is not None and optimizer.dynamic else []


def set_steps_taken(optimizer: Any, like: Any) -> None:
    """Under gradient accumulation, Keras 3's `iterations` is derived from a count of all steps."""
    if adapter_for(like).major == 3 and "_iterations" in vars(like):
        optimizer._iterations.assign(like._iterations)
    else:
        optimizer.iterations.assign(steps_taken(like))


def decay_alike(optimizer: Any, old: Weight, new: Weight) -> None:
    """Exclude `new` from weight decay if `old` was excluded as a variable. An exclusion by name needs no help."""
    excluded = vars(optimizer).get("_exclude_from_weight_decay", ())
    if not is_legacy(optimizer) and optimizer._var_key(old) in excluded:
        vars(optimizer)["_exclude_from_weight_decay"] = type(excluded)([*excluded, optimizer._var_key(new)])


def steps_taken(optimizer: Optimizer) -> int:
    legacy_and_unused = is_legacy(optimizer) and optimizer._iterations is None  # asking would make the counter
    return 0 if legacy_and_unused else int(optimizer.iterations.numpy())


def fresh_copy(optimizer: Optimizer) -> Optimizer:
    """An optimizer with the same settings and no state."""
    copy = type(optimizer).from_config(optimizer.get_config())
    ours, theirs = vars(unwrapped(copy)), vars(unwrapped(optimizer))
    # A config leaves out what `exclude_from_weight_decay` was told.
    ours.update({name: value for name, value in theirs.items() if name.startswith("_exclude_from_weight_decay")})
    if "_exclude_from_weight_decay_cache" in theirs:
        ours["_exclude_from_weight_decay_cache"] = {}
    return copy


def decay_by_name(optimizer: Optimizer) -> tuple[float, list[str]] | None:
    """The rate and exclusions of a legacy Adam that decays weights itself, as Hugging Face's AdamWeightDecay does."""
    rate = getattr(optimizer, "weight_decay_rate", None)
    if not isinstance(rate, int | float) or getattr(optimizer, "_include_in_weight_decay", None):
        return None
    return rate, list(getattr(optimizer, "_exclude_from_weight_decay", None) or ())


def has_state(optimizer: Optimizer) -> bool:
    inner = unwrapped(optimizer)
    return bool(inner._slots if is_legacy(inner) else getattr(inner, "built", getattr(inner, "_built", False)))
