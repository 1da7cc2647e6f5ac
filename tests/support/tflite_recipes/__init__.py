"""How to add a valid, random use of each TFLite operator to a `random_tflite.Draft`, called `d` here."""

from support.tflite_recipes import axes, elementwise, images, movement, products
from support.tflite_recipes.base import ALL, RECIPES, Unfit

__all__ = ["ALL", "RECIPES", "Unfit", "axes", "elementwise", "images", "movement", "products"]
