"""A pandas offset as text and numbers. Its `freqstr` would omit holidays and opening hours."""

import numpy as np
import pandas as pd


def get_fields(offset: pd.offsets.BaseOffset) -> dict[str, object]:
    arguments = dict(offset.kwds)
    if (business_days := arguments.pop("calendar", None)) is not None:
        # A `calendar` argument overrides `weekmask`.
        if (np.busdaycalendar(offset.weekmask).weekmask != business_days.weekmask).any():
            arguments["weekmask"] = business_days.weekmask.tolist()
        arguments["holidays"] = business_days.holidays.astype(str).tolist()
    for name in arguments.keys() & {"start", "end"}:
        arguments[name] = [time.strftime("%H:%M") for time in arguments[name]]
    if "offset" in arguments:
        arguments["offset"] = pd.Timedelta(arguments["offset"]).total_seconds()
    return {"name": type(offset).__name__, "n": offset.n, "normalize": offset.normalize} | arguments


def create_offset(name: str, **arguments: object) -> pd.offsets.BaseOffset:
    if name not in pd.offsets.__all__:
        raise ValueError(f"the date offset is {name!r:.40}, expected a class in pandas.offsets.")
    if "offset" in arguments:
        arguments["offset"] = pd.Timedelta(seconds=arguments["offset"])
    return getattr(pd.offsets, name)(**arguments)
