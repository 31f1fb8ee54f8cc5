import re
import warnings

from optim_hparams import Recipe


def load_and_list(source, overrides=(), **options):
    """The recipe, and the items of the warning about what was not read. There is one such warning at most."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recipe = Recipe.load(source, overrides, **options)
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    assert len(messages) <= 1, messages
    pattern = r"(?:not read|not carried over from [\w-]+): (.*)\. Set what you need"
    return recipe, re.search(pattern, messages[0])[1].split("; ") if messages else []
