"""Every built-in feature of the networks, by name."""

from functools import cache

from datamodules.layout import layouts
from datamodules.network_inputs.trip_features import COUNTED_RECIPES, STOP_RECIPES, Recipe


@cache
def recipes() -> dict[str, Recipe]:
    """In the order in which a network takes them."""
    of_layouts = {name: recipe for layout in layouts().values() for name, recipe in layout.recipes.items()}
    return STOP_RECIPES | of_layouts | COUNTED_RECIPES
