import pytest

from optim_hparams.cli import plots, train


@pytest.fixture
def drawn(monkeypatch):
    """The figures that commands save."""
    figures, save = [], plots.save_figure
    monkeypatch.setattr(plots, "save_figure", lambda figure, path: figures.append(figure) or save(figure, path))
    return figures


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes longer than a toy's training."""
    monkeypatch.setattr(train, "plot_history", lambda path, history: None)
