import numpy as np

from fastlstm.models import Forecaster

SHORT_FIT_SETTINGS = {"epochs": 2, "hidden_size": 8, "random_state": 0}


def compute_rmse(forecasts, actual):
    return np.sqrt(np.nanmean((np.asarray(forecasts) - np.asarray(actual)) ** 2))


def make_wave(length, period=12):
    return np.sin(2 * np.pi * np.arange(length) / period)


def make_noise(shape, deviation=1.0, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, shape)


def fit_and_predict(series, **options):
    return Forecaster(random_state=0, **options).fit(series).predict(series)
