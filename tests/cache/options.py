"""A user's module of settings, for a model in another."""

GAIN = 2.0
LOCAL_GAIN = 3.0
GAIN_7 = 4.0
