"""Rank 0's side of a save: turns the ranks' offers into a plan, and their results into manifests. No I/O."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardfmt.engine.assign import Files, assign_tensors
from shardfmt.engine.assign_values import assign_blobs, choose_senders, common_mesh, find_slots
from shardfmt.engine.commit import data_folder
from shardfmt.engine.holdings import Holding, find_holdings, refuse
from shardfmt.engine.offers import Offer, by_schema
from shardfmt.errors import MismatchError, name_ranks, some
from shardfmt.format.catalogue import Catalogue, FileRecord, InlineValue
from shardfmt.format.groups import merge_trees
from shardfmt.format.manifest import encode_manifest
from shardfmt.format.names import branches
from shardfmt.format.strict_json import Json
from shardfmt.format.versions import FORMAT, VERSION
from shardfmt.layout import Box

DIGEST_CHARS = 16


class Assignment(NamedTuple):
    """One rank's share of a plan, as plain lists."""

    files: list[tuple[str, list[Json], list[Json]]]
    """For each file: its name, its `PieceTask`s and its blobs."""
    checks: list[tuple[list[int], Box | None]]
    """The tensors, by index, whose shard or box other ranks claim to hold too."""
    renames: list[tuple[str, str]]
    """The stored names of tensors that some other rank knows to be tied."""


class Outcome(NamedTuple):
    """What one rank reports when it has written its files."""

    records: list[Json]
    replica_digests: list[str]
    values: list[tuple[int, Json]]


class _Replicas(NamedTuple):
    tensors: list[Holding]
    holders: list[tuple[int, int]]
    """Each rank, and the index of this check among its own."""


class Coordinator:
    """The plan for one set of offers. It serves every save for which they stay the same.

    `nodes` gives, for each rank, the rank that publishes the manifest for its folder.
    """

    def __init__(self, offers: Sequence[Offer], nodes: Sequence[int]) -> None:
        self.offers, self.nodes = offers, nodes
        holdings, aliases = find_holdings(dict(enumerate(offers)))
        schemas = [schema for schema, _ in by_schema(enumerate(offers))]
        leaves = [holding.name for holding in holdings] + list(aliases)
        named = [value.name for schema in schemas for value in schema.values if value.kind != "attachment"]
        inner = branches([*leaves, *named])
        mesh = common_mesh(offers)
        self._slots = find_slots(offers, mesh, inner)
        uses = Counter([*leaves, *{slot.name for slot in self._slots if slot.kind != "attachment"}])
        clashes = [name for name, count in uses.items() if count > 1 or name in inner]
        refuse([f"{name} is a different kind of thing on different ranks" for name in clashes])

        self.assignments = [Assignment([], [], []) for _ in offers]
        self._replicas = self._plan_checks(holdings)
        members = defaultdict(list)
        for rank, node in enumerate(nodes):
            members[node].append(rank)
        self._drafts: dict[int, tuple[Catalogue, Files]] = {}
        for node, ranks in members.items():
            own = {rank: offers[rank] for rank in ranks}
            if len(members) > 1:
                holdings, aliases = find_holdings(own, partial=True)
            draft = Catalogue(FORMAT, VERSION, aliases=aliases, mesh=mesh, partial=len(members) > 1)
            self._drafts[node] = (draft, self._plan_files(draft, holdings, own))

    def _plan_checks(self, holdings: Sequence[Holding]) -> list[_Replicas]:
        alike = defaultdict(list)
        for holding in holdings:
            alike[holding.division].append(holding)
        found = []
        for division, tensors in alike.items():
            indices = [list(column) for column in zip(*(tensor.indices for tensor in tensors), strict=True)]
            for box, holders in division.replicas:
                found.append(_Replicas(tensors, []))
                for rank, member in holders:
                    checks = self.assignments[rank].checks
                    found[-1].holders.append((rank, len(checks)))
                    checks.append((indices[member], box))
        return found

    def _plan_files(self, draft: Catalogue, holdings: Sequence[Holding], offers: dict[int, Offer]) -> Files:
        files = Files()
        draft.tensors = assign_tensors(holdings, files)
        assign_blobs(self._slots, offers, files, draft)
        for schema, ranks in by_schema(offers.items()):
            draft.containers.update(schema.containers)
            draft.omitted += schema.omitted
            renames = [(t.name, draft.aliases[t.name]) for t in schema.tensors if t.name in draft.aliases]
            for rank in ranks:
                self.assignments[rank].renames.extend(renames)
                self.assignments[rank].files.extend(
                    [(f.name, f.pieces, f.blobs) for f in files.by_rank[rank]]
                )
        draft.omitted = [name for name in dict.fromkeys(draft.omitted) if draft.tensor(name) is None]
        return files

    def senders(self, value_digests: Sequence[Sequence[str]]) -> list[list[int]]:
        """For each rank, the values that it must send along with its outcome."""
        chosen = choose_senders(self._slots, value_digests)
        return [chosen.get(rank, []) for rank in range(len(self.offers))]

    def compare_replicas(self, outcomes: Sequence[Outcome]) -> list[str]:
        """Raises if replicas differ. Returns the names of the buffers that do."""
        problems, buffers = [], []
        for tensors, holders in self._replicas:
            digests = [outcomes[rank].replica_digests[index] for rank, index in holders]
            for position, tensor in enumerate(tensors) if len(set(digests)) > 1 else ():
                part = slice(position * DIGEST_CHARS, (position + 1) * DIGEST_CHARS)
                own = [(rank, digest[part]) for (rank, _), digest in zip(holders, digests, strict=True)]
                others = [rank for rank, digest in own if digest != own[0][1]]
                if torn := [rank for rank, count in Counter(r for r, _ in set(own)).items() if count > 1]:
                    problems.append(
                        f"{tensor.name} is tied to another name, or repeats a part of itself, but the copies "
                        f"differ on {name_ranks(torn)}"
                    )
                elif others and tensor.lenient:
                    buffers.append(tensor.name)
                elif others:
                    problems.append(
                        f"{tensor.name} differs between rank {holders[0][0]} and {name_ranks(others)}, which "
                        "claim the same elements; give it a layout if it is sharded, or wrap it in PerRank"
                    )
        refuse(problems)
        return list(dict.fromkeys(buffers))

    def manifests(
        self, outcomes: Sequence[Outcome], save_id: str, metadata: Json, run: dict[str, Json] | None
    ) -> dict[int, tuple[bytes, dict[str, int]]]:
        """For each rank that publishes one: the manifest, and the size of each of its files."""
        values = self._merged_values(outcomes)
        manifests = {}
        for node, (draft, files) in self._drafts.items():
            records = {
                file.name: FileRecord(*record)
                for rank, planned in sorted(files.by_rank.items())
                for file, record in zip(planned, outcomes[rank].records, strict=True)
            }
            catalogue = dataclasses.replace(
                draft,
                values={**values, **draft.values},
                files=records,
                save_id=save_id,
                metadata=metadata,
                run=run,
            )
            sizes = {name: record.size for name, record in records.items()}
            manifests[node] = (encode_manifest(catalogue, data_folder(save_id)), sizes)
        return manifests

    def _merged_values(self, outcomes: Sequence[Outcome]) -> dict[str, InlineValue]:
        versions: defaultdict[str, dict[int, Json]] = defaultdict(dict)
        for rank, outcome in enumerate(outcomes):
            for index, tree in outcome.values:
                versions[self.offers[rank].schema.values[index].name][rank] = tree
        values, problems = {}, []
        for name, trees in versions.items():
            first, *others = trees.values()
            try:
                values[name] = InlineValue(merge_trees([first, *others]) if others else first)
            except MismatchError as error:
                problems.append(f"{name} differs among the ranks {some(trees)}: {error}")
        refuse(problems)
        return values
