"""Our optimizers in Hugging Face's `Trainer`, or in any trainer that derives from it."""

from .mixin import RecipeMixin, RecipeTrainer

__all__ = ["RecipeMixin", "RecipeTrainer"]
