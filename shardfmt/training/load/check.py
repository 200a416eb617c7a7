"""Pools what the ranks have found, so that a mismatch on any rank stops all before anything changes."""

from collections import defaultdict
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from shardfmt.distributed.messages import Round
from shardfmt.distributed.team import Team
from shardfmt.errors import MismatchError, itemize, list_some
from shardfmt.format.optimizers import GROUPS
from shardfmt.training.load.changing_keys import OtherRanks
from shardfmt.training.load.findings import Findings, merge_findings, missing_problem, unused_problem
from shardfmt.training.load.match import StateMatcher
from shardfmt.training.load.names import SavedNameMap
from shardfmt.training.load.plan import LoadPlan


class LaterRounds(NamedTuple):
    """The rounds that are played only if some rank needs them."""

    adoption: bool
    """Some rank waits to hear what the others load, before it can finish its plan."""
    handover: bool
    """Some rank has values to hand over, which must wait until every rank has read its tensors."""
    hooks: bool
    """Load hooks may add to the report."""


class _NameSet(NamedTuple):
    """A set of saved names in a form that stays small for thousands of ranks."""

    mask: str
    """A 0 or 1 for each name of the catalogue."""
    others: list[str]
    """Those that the load has made itself."""


class _Claims(NamedTuple):
    """What a rank has found, or in the reply, all ranks."""

    findings: Findings
    rounds: LaterRounds
    catalogue: str
    """A hash of its names. Nodes that share no folder have catalogues of their own."""
    used: _NameSet
    optional: _NameSet
    object_names: list[str]
    live_keys: dict[str, str]
    """In the reply, only those that are the same on all ranks."""
    stray_parameters: dict[str, list[str]]
    """In the reply, only those that no rank's optimizer has."""


class CheckedLoad(NamedTuple):
    findings: Findings
    skipped: list[str]
    rounds: LaterRounds


_CLAIMS = Round("claims", _Claims, _Claims)


def check_load(team: Team, plan: LoadPlan, matcher: StateMatcher, top_keys: set[str]) -> CheckedLoad:
    """Finish the plan with the other ranks. Raises `MismatchError` with every mismatch, if there is any.

    Ranks that see different names may come to different verdicts, so a round must follow before any change.
    """
    saved = plan.saved
    names = list(saved.catalogue.names())

    def pool() -> tuple[_Claims, set[str], set[str]]:
        rounds = LaterRounds(
            bool(matcher.questions.adoptions), bool(plan.actions or plan.copies), plan.expects_late_findings
        )
        nothing = _NameSet("", [])
        claims = _Claims(
            plan.findings,
            rounds,
            "",
            nothing,
            nothing,
            matcher.questions.object_names,
            matcher.questions.live_keys,
            matcher.questions.stray_parameters,
        )
        if team.size == 1:
            return claims._replace(findings=merge_findings([plan.findings])), saved.used, saved.optional
        claims = claims._replace(
            catalogue=xxh3_64_hexdigest("\0".join(names).encode()),
            used=_pack(saved.used, names, saved),
            optional=_pack(saved.optional, names, saved),
        )
        claims = team.exchange(_CLAIMS, claims, _merge_claims)
        return claims, _unpack(claims.used, names), _unpack(claims.optional, names)

    claims, used, optional = pool()
    if claims.rounds.adoption:
        matcher.adopt(OtherRanks(set(used), set(claims.object_names), claims.live_keys))
        claims, used, optional = pool()
    return _judge(plan, claims, used, optional, top_keys, matcher.module_holders)


def _judge(
    plan: LoadPlan,
    claims: _Claims,
    used: set[str],
    optional: set[str],
    top_keys: set[str],
    holders: list[str],
) -> CheckedLoad:
    saved, findings = plan.saved, claims.findings
    present = {name.partition("/")[0] for name in saved.stored}
    skipped = sorted(present - top_keys)
    used_ties = {saved.identity(alias) for alias in saved.catalogue.aliases if alias in used}
    unused: list[str] = []
    for name, stored in saved.stored.items():
        if stored in used or saved.identity(stored) in used or saved.identity(stored) in used_ties:
            continue
        if name.partition("/")[0] in top_keys and saved.wanted(name):
            (findings.unused if stored in optional else unused).append(name)

    problems = list(findings.problems)
    if findings.missing and not plan.options.allow_missing:
        problems.append(missing_problem(findings.missing))
    if unused and not plan.options.allow_unused:
        problems.append(unused_problem(unused))
    problems += [_rebuild_advice(name) for name in holders if any(f"{name}/" in each for each in problems)]
    if problems and skipped and not present & top_keys:
        problems.append(f"the checkpoint's top-level keys are {list_some(skipped)}")
    if problems:
        raise MismatchError(itemize(f"the state does not fit {plan.source.url}, and is unchanged", problems))
    findings.unused += unused
    for optimizer, parameters in claims.stray_parameters.items():
        findings.unused += [f"{optimizer}/{GROUPS}/{parameter}" for parameter in parameters]
    return CheckedLoad(findings, skipped, claims.rounds)


def _rebuild_advice(name: str) -> str:
    """Handing the object a model that does not fit would give up the check before anything changes."""
    return (
        f"if the load_state_dict of {name} builds its model anew, build it at the saved size before the "
        "load; sf.open(path).values has the saved settings"
    )


def _pack(stored: set[str], names: list[str], saved: SavedNameMap) -> _NameSet:
    if not stored:
        return _NameSet("", [])
    mask = "".join(["1" if name in stored else "0" for name in names])
    return _NameSet(mask, sorted(stored & saved.decoded.keys()))


def _unpack(packed: _NameSet, names: list[str]) -> set[str]:
    return {name for name, bit in zip(names, packed.mask, strict=False) if bit == "1"}.union(packed.others)


def _union(sets: list[_NameSet]) -> _NameSet:
    bits, length = 0, max(len(each.mask) for each in sets)
    for mask in {each.mask for each in sets if each.mask}:
        bits |= int(mask, 2)
    return _NameSet(f"{bits:0{length}b}", sorted({name for each in sets for name in each.others}))


def _merge_claims(all_claims: list[_Claims]) -> list[_Claims]:
    hashes: defaultdict[str, set[str]] = defaultdict(set)
    by_catalogue: defaultdict[str, list[_Claims]] = defaultdict(list)
    strays: dict[str, set[str]] = {}
    for claims in all_claims:
        for name, parameters in claims.stray_parameters.items():
            strays.setdefault(name, set(parameters)).intersection_update(parameters)
        by_catalogue[claims.catalogue].append(claims)
        for name, keys in claims.live_keys.items():
            hashes[name].add(keys)
    common = all_claims[0]._replace(
        findings=merge_findings(claims.findings for claims in all_claims),
        rounds=LaterRounds(*map(any, zip(*(claims.rounds for claims in all_claims), strict=True))),
        object_names=sorted({name for claims in all_claims for name in claims.object_names}),
        stray_parameters={name: sorted(parameters) for name, parameters in strays.items()},
        live_keys={name: min(each) for name, each in hashes.items() if len(each) == 1},
    )
    replies = {
        catalogue: common._replace(
            used=_union([claims.used for claims in alike]),
            optional=_union([claims.optional for claims in alike]),
        )
        for catalogue, alike in by_catalogue.items()
    }
    return [replies[claims.catalogue] for claims in all_claims]
