"""The Forecaster. docs/forecasting.md describes its stages."""
