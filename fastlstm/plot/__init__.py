"""Plots of gates, gradients, training and forecasts. Each function returns its Figure."""

from fastlstm._core.extras import require_extra as _require_extra
from fastlstm._core.saving.public_names import set_public_module as _set_public_module

with _require_extra("plot"):
    from fastlstm.plot._forecasts import backtest, forecast
    from fastlstm.plot._gates import gates
    from fastlstm.plot._training import gradient_flow, training_curves

__all__ = ["backtest", "forecast", "gates", "gradient_flow", "training_curves"]

_set_public_module(__name__)
