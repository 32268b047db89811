"""The table of GRPOConfig's settings."""

from rollfit.training.trl.configuration import own_defaults
from rollfit.training.trl.settings import SETTINGS


def test_every_setting_of_trls_is_judged():
    assert own_defaults().keys() == SETTINGS.keys()
