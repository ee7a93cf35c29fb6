"""The kinds of tensor into which `fit` and the report split a peak, and the phases of a step."""

from collections.abc import Mapping

from memstow._sizes import format_size

WEIGHTS, GRADIENTS, STATE = "weights", "gradients", "optimizer state"
ACTIVATIONS, TEMPORARIES, INPUTS, OTHER = "activations", "temporaries", "inputs", "other"
CATEGORIES = WEIGHTS, GRADIENTS, STATE, INPUTS, OTHER, ACTIVATIONS, TEMPORARIES
"""In the order in which a chart stacks them, the longest-lived first."""

OUTSIDE, FORWARD, BACKWARD, UPDATE = "", "forward", "backward", "update"
PHASES = OUTSIDE, FORWARD, BACKWARD, UPDATE


def format_categories(by_category: Mapping[str, int]) -> str:
    """Sizes with their names, the largest first. Those under a thousandth of all are left out."""
    least = sum(by_category.values()) / 1000
    largest_first = sorted(by_category.items(), key=lambda item: -item[1])
    return ", ".join(f"{format_size(size)} {name}" for name, size in largest_first if size > least)
