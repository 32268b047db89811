"""What becomes of each of a trainer's settings under a plug-in, so that none is ignored.

A plug-in has a table that gives every setting of its trainer a treatment. Each setting that a job
changes from its default becomes a finding with that treatment. What is wrong only with certain
values, or with another setting, is found by the plug-in's code, and passed in as refusals.

    table = under("rollout", {
        "dtype seed": HONOURED,
        "temperature top_p": translated("Pinned on every call."),
    })
    announce("verl", judge(table, changed(settings, defaults), refusals))

A job's start and `rollfit check` both end in `announce`. Nothing here imports a trainer.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rollfit.core.errors import ConfigError
from rollfit.training.plugin.options import PluginOptions

Kind = Literal["refused", "unknown", "replaced", "unused", "translated", "honoured", "unrelated"]


class Treatment(NamedTuple):
    kind: Kind
    detail: str = ""


class Finding(NamedTuple):
    setting: str
    kind: Kind
    detail: str


Table = Mapping[str, Treatment]  # a name also stands for all the settings below it
Refusal = tuple[str, str]  # a setting, and what is wrong with it, with the remedy

HONOURED = Treatment("honoured")  # it works as it does without rollfit
UNRELATED = Treatment("unrelated")  # it bears on neither rollouts nor rewards, and is not printed
_UNKNOWN = Treatment("unknown", "It has no effect on an agent's calls or rewards.")

_HEADINGS: dict[Kind, str] = {
    "refused": "Refused",
    "unknown": "Unknown to rollfit",
    "replaced": "Replaced by play",
    "unused": "Unused",
    "translated": "Translated",
    "honoured": "Honoured",
}


def translated(into: str) -> Treatment:
    """rollfit gives the setting its effect, where the trainer's own rollouts would have."""
    return Treatment("translated", into)


def replaced(by: str) -> Treatment:
    """It sets up an agent or a reward of the trainer's, whose place `play` takes."""
    return Treatment("replaced", by)


def unused(why: str) -> Treatment:
    """It has no effect, and the job trains rightly without one."""
    return Treatment("unused", why)


def refused(remedy: str) -> Treatment:
    """Any value but the default would train wrongly."""
    return Treatment("refused", remedy)


def under(section: str, treatments: Mapping[str, Treatment]) -> dict[str, Treatment]:
    """A table of one section. Each key holds one or more names, with spaces between them."""
    return {
        f"{section}.{name}".lstrip("."): treatment
        for names, treatment in treatments.items()
        for name in names.split()
    }


def flattened(config: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """Each value of a nested configuration, by its dotted name."""
    settings: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            settings |= flattened(value, f"{section}{key}.")
        else:
            settings[f"{section}{key}"] = value
    return settings


def changed(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[str]:
    """The names of the settings that differ from the trainer's defaults. An empty one is unset."""
    usual = flattened(defaults)
    given = flattened(config)
    return [name for name, value in given.items() if value not in (usual.get(name), {})]


def read_options(given: Mapping[str, Any]) -> tuple[PluginOptions, list[Refusal]]:
    """The user's options, or their mistake with stand-ins, so that the rest can be judged too."""
    try:
        return PluginOptions.load(given), []
    except ConfigError as error:
        tools = given.get("tools") is not False
        return PluginOptions(play=None, failure_reward=None, tools=tools), [("rollfit", str(error))]


def judge(table: Table, settings: Iterable[str], refusals: Iterable[Refusal]) -> list[Finding]:
    """A finding for each refusal, and for each of the settings that no refusal names."""
    findings = [Finding(setting, "refused", remedy) for setting, remedy in refusals]
    named = {finding.setting for finding in findings}
    for setting in settings:
        if named.isdisjoint(_with_its_sections(setting)):
            findings.append(_looked_up(table, setting))
    return [finding for finding in dict.fromkeys(findings) if finding.kind != "unrelated"]


def announce(trainer: str, findings: Sequence[Finding]) -> None:
    """Print the findings, or raise those that are refusals. No value shows, as one may be a key."""
    if accepted := [finding for finding in findings if finding.kind != "refused"]:
        print(f"What rollfit does with {trainer}'s settings:\n{_listed(accepted)}", flush=True)
    refuse(trainer, findings)


def refuse(trainer: str, findings: Sequence[Finding]) -> None:
    """Raise one ConfigError with every refusal, since each start of a trainer is slow."""
    if refusals := [finding for finding in findings if finding.kind == "refused"]:
        raise ConfigError(
            f"rollfit cannot train with this configuration of {trainer}.\n{_listed(refusals)}"
        )


def _looked_up(table: Table, setting: str) -> Finding:
    """The narrowest entry decides, and the finding has that entry's name."""
    for name in _with_its_sections(setting):
        if name in table:
            return Finding(name, *table[name])
    return Finding(setting, *_UNKNOWN)


def _with_its_sections(setting: str) -> Iterator[str]:
    """For "a.b.c", that name, then "a.b", then "a"."""
    while setting:
        yield setting
        setting = setting.rpartition(".")[0]


def _listed(findings: Sequence[Finding]) -> str:
    """By kind. Settings with the same detail stand together, above it."""
    lines = []
    for kind, heading in _HEADINGS.items():
        by_detail: dict[str, list[str]] = {}
        for finding in findings:
            if finding.kind == kind:
                by_detail.setdefault(finding.detail, []).append(finding.setting)
        if by_detail:
            lines.append(f"{heading}:")
        for detail, settings in by_detail.items():
            lines += [f"  {setting}" for setting in sorted(settings)]
            if detail:
                lines.append(f"      {detail}")
    return "\n".join(lines)
