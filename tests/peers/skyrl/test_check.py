"""`rollfit check skyrl`, and the table of SkyRL's settings that it shares with a job's start."""

from functools import partial

from skyrl.train.config import SkyRLTrainConfig, get_config_as_dict

from rollfit.training.plugin.findings import flattened, judge
from rollfit.training.skyrl.config import read_arguments
from rollfit.training.skyrl.settings import SETTINGS
from tests.peers import findings
from tests.peers.findings import kinds
from tests.peers.skyrl.test_config import ENGINE, documented

check = partial(findings.check, "skyrl")


def test_every_setting_of_skyrls_is_judged():
    settings = flattened(get_config_as_dict(SkyRLTrainConfig()))
    assert [each.setting for each in judge(SETTINGS, settings, []) if each.kind == "unknown"] == []
    # These sections have an entry as a whole, which must not hide a new setting in them.
    for name in settings:
        if name.startswith("trainer.algorithm."):
            assert ".".join(name.split(".")[:3]) in SETTINGS


def test_check_prints_what_the_start_of_the_job_prints(capsys):
    expected = {
        "generator.sampling_params.stop=[canary]": "Translated",
        "trainer.algorithm.advantage_estimator=reinforce++": "Honoured",
        "environment=": "Replaced by play",
        "generator.use_cache_salt=false": "Unused",
    }
    given = [each.replace("environment=", "environment.env_class=search") for each in expected]
    arguments = [*documented(), *given, f"{ENGINE}.max_num_seqs=8"]
    status, printed, errors = check(*arguments)
    assert (status, errors) == (0, "")
    found = kinds(printed)
    assert [found[each.split("=")[0]] for each in expected] == list(expected.values())
    assert f"{ENGINE}.max_num_seqs" not in found
    assert "canary" not in printed
    read_arguments(arguments)
    assert printed == f"{capsys.readouterr().out}Nothing is refused.\n"


def test_check_names_every_refusal_at_once():
    status, printed, errors = check(f"{ENGINE}.enable_pd=true", "generator.typo=1")
    assert status == 1
    assert kinds(printed) == {"generator.typo": "Unknown to rollfit"}
    assert kinds(errors).keys() == {
        "rollfit",
        "trainer.override_entrypoint",
        f"{ENGINE}.enable_pd",
        f"{ENGINE}.engine_init_kwargs.tool_call_parser",
    }


def test_arguments_that_cannot_be_read_are_named():
    status, _, errors = check("generator.sampling_params.stop=[END")
    assert status == 1
    assert errors.startswith("rollfit check: SkyRL cannot read these arguments")
