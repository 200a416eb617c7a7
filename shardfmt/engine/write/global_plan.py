"""Rank 0's side of a save: turns local plans into a global one, and results into manifests. No I/O."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardfmt.engine.write.assign_tensors import BlobTask, Files, PieceTask, assign_tensors
from shardfmt.engine.write.assign_values import assign_blobs, choose_senders, common_mesh, find_slots
from shardfmt.engine.write.commit import data_folder
from shardfmt.engine.write.local_plan import LocalPlan, by_schema
from shardfmt.engine.write.manifest_limits import ManifestLimits
from shardfmt.engine.write.ownership import TensorOwners, find_owners, refuse
from shardfmt.engine.write.shard_data import Unstaged
from shardfmt.errors import MismatchError, list_some, name_ranks
from shardfmt.format.catalogue import Catalogue, FileRecord, InlineValue
from shardfmt.format.file_records import shared_sizes, stored_sizes
from shardfmt.format.manifest import encode_manifest
from shardfmt.format.names import branches
from shardfmt.format.param_groups import merge_trees
from shardfmt.format.state_notes import merge_notes
from shardfmt.format.strict_json import Json
from shardfmt.format.versions import FORMAT, VERSION
from shardfmt.layout import Box

DIGEST_CHARS = 16


class FileTask(NamedTuple):
    """One data file for a rank to write."""

    name: str
    pieces: list[PieceTask]
    blobs: list[BlobTask]


class CheckTask(NamedTuple):
    """Tensors of which other ranks claim to hold the same elements, so that digests must be compared."""

    tensors: list[int]
    """Their indices in this rank's schema."""
    box: Box | None
    """The elements in question, or None for this rank's whole shard."""


class Assignment(NamedTuple):
    """One rank's share of the global plan."""

    files: list[FileTask]
    checks: list[CheckTask]
    renames: dict[str, str]
    """The stored names of tensors that some other rank knows to be tied."""


class WriteResult(NamedTuple):
    """What one rank reports when it has written its files."""

    records: list[FileRecord]
    replica_digests: list[str]
    """For each check: the digests of its tensors, joined."""
    values: dict[int, Json]
    """The values that rank 0 asked for, by their index in this rank's schema."""
    bases: dict[str, FileRecord] | None = None
    """By path, the files of earlier saves that this rank's deltas apply to."""


class NodeManifest(NamedTuple):
    """What the rank that publishes for a folder needs to commit."""

    text: str
    file_sizes: dict[str, int]
    shared_sizes: dict[str, int]


class _Replicas(NamedTuple):
    tensors: list[TensorOwners]
    owners: list[tuple[int, int]]
    """Each rank, and the index of this check among its own."""


class _Draft(NamedTuple):
    """The manifest of one folder, but for what each save adds."""

    catalogue: Catalogue
    files: Files
    limits: ManifestLimits


class GlobalPlan:
    """Who writes and compares what. It never changes, and serves every save with the same local plans.

    `publishers` gives, for each rank, the rank that publishes the manifest of its folder, and `unstaged` the
    replicas that it cannot write. Raises `MismatchError` if the local plans do not form one checkpoint.
    """

    def __init__(
        self,
        local_plans: Sequence[LocalPlan],
        publishers: Sequence[int],
        unstaged: Mapping[int, Unstaged] | None = None,
    ) -> None:
        self._unstaged = unstaged
        self.local_plans, self.publishers = local_plans, list(publishers)
        tensors, aliases = find_owners(dict(enumerate(local_plans)))
        mesh = common_mesh(local_plans)
        schemas = by_schema(enumerate(local_plans))

        tensor_names = [*(tensor.name for tensor in tensors), *aliases]
        value_names = [v.name for schema, _ in schemas for v in schema.values if v.kind != "attachment"]
        inner_names = branches([*tensor_names, *value_names])
        self._slots = find_slots(local_plans, mesh, inner_names)
        uses = Counter([*tensor_names, *{slot.name for slot in self._slots if slot.kind != "attachment"}])
        clashes = [name for name, count in uses.items() if count > 1 or name in inner_names]
        refuse([f"{name} is a different kind of thing on different ranks" for name in clashes])

        self.assignments = [Assignment([], [], {}) for _ in local_plans]
        self._replicas = self._plan_checks(tensors)
        extensions = merge_notes([(schema.notes, ranks) for schema, ranks in schemas], len(local_plans))
        nodes: defaultdict[int, dict[int, LocalPlan]] = defaultdict(dict)
        for rank, publisher in enumerate(publishers):
            nodes[publisher][rank] = local_plans[rank]
        partial = len(nodes) > 1
        self._drafts: dict[int, _Draft] = {}
        for publisher, node_plans in nodes.items():
            if partial:
                tensors, aliases = find_owners(node_plans, partial=True)
            catalogue = Catalogue(FORMAT, VERSION, aliases=aliases, mesh=mesh, partial=partial)
            catalogue.extensions = extensions
            self._drafts[publisher] = self._plan_files(catalogue, tensors, node_plans)

    def _plan_checks(self, tensor_owners: Sequence[TensorOwners]) -> list[_Replicas]:
        by_partition = defaultdict(list)
        for tensor in tensor_owners:
            if tensor.partition.replicas:
                by_partition[tensor.partition].append(tensor)
        found = []
        for partition, tensors in by_partition.items():
            # For each schema that has these tensors: their indices in it.
            indices = [list(column) for column in zip(*(tensor.indices for tensor in tensors), strict=True)]
            for box, owners in partition.replicas:
                replicas = _Replicas(tensors, [])
                for rank, member in owners:
                    checks = self.assignments[rank].checks
                    replicas.owners.append((rank, len(checks)))
                    checks.append(CheckTask(indices[member], box))
                found.append(replicas)
        return found

    def _plan_files(
        self, catalogue: Catalogue, tensors: Sequence[TensorOwners], local_plans: dict[int, LocalPlan]
    ) -> _Draft:
        files, aliases = Files(), catalogue.aliases
        catalogue.tensors = assign_tensors(tensors, files, self._unstaged)
        assign_blobs(self._slots, local_plans, files, catalogue)
        omitted: list[str] = []
        for schema, ranks in by_schema(local_plans.items()):
            catalogue.containers.update(schema.containers)
            omitted += schema.omitted
            renames = {spec.name: aliases[spec.name] for spec in schema.tensors if spec.name in aliases}
            for rank in ranks:
                self.assignments[rank].renames.update(renames)
                for file in files.by_rank[rank]:
                    self.assignments[rank].files.append(FileTask(file.name, file.pieces, file.blobs))
        catalogue.omitted = [name for name in dict.fromkeys(omitted) if catalogue.tensor(name) is None]
        return _Draft(catalogue, files, ManifestLimits(catalogue, files.all()))

    def senders(
        self, value_digests: Sequence[Sequence[str]], lenient: bool = False
    ) -> tuple[list[list[int]], list[str]]:
        """For each rank, the values that it must send with its result, and the names of those that differ."""
        chosen, differing = choose_senders(self._slots, value_digests, lenient)
        return [chosen.get(rank, []) for rank in range(len(self.local_plans))], differing

    def check_manifest_size(
        self,
        senders: Sequence[Sequence[int]],
        value_sizes: Sequence[Sequence[int]],
        metadata: Json,
        run: dict[str, Json] | None,
    ) -> None:
        """Raises `UsageError` if the values that `senders` will send make a manifest too large."""
        sizes = {}
        for rank, indices in enumerate(senders):
            for index in indices:
                sizes[self.local_plans[rank].schema.values[index].name] = value_sizes[rank][index]
        for draft in self._drafts.values():
            draft.limits.check_size(sizes, metadata, run)

    def compare_replicas(self, results: Sequence[WriteResult], lenient: bool = False) -> list[str]:
        """Raises if replicas differ. Returns the names of the buffers that do.

        In a `lenient` save any vector or scalar may be a buffer, as in a state dict that a module gave.
        """
        problems, buffers = [], []
        for tensors, owners in self._replicas:
            joined = [(rank, results[rank].replica_digests[index]) for rank, index in owners]
            if len({digests for _, digests in joined}) == 1:
                continue
            for position, tensor in enumerate(tensors):
                part = slice(position * DIGEST_CHARS, (position + 1) * DIGEST_CHARS)
                copies = [(rank, digests[part]) for rank, digests in joined]
                first_rank, first_digest = copies[0]
                differing = [rank for rank, digest in copies if digest != first_digest]
                versions = Counter(rank for rank, _ in set(copies))
                if torn := [rank for rank, count in versions.items() if count > 1]:
                    problems.append(
                        f"{tensor.name} is tied to another name, or repeats a part of itself, but the copies "
                        f"differ on {name_ranks(torn)}"
                    )
                elif differing and (tensor.lenient or (lenient and len(tensor.partition.shape) <= 1)):
                    buffers.append(tensor.name)
                elif differing:
                    problems.append(
                        f"{tensor.name} differs between rank {first_rank} and {name_ranks(differing)}, which "
                        "claim the same elements; give it a layout if it is sharded, or wrap it in PerRank"
                    )
        refuse(problems)
        return list(dict.fromkeys(buffers))

    def manifests(
        self, results: Sequence[WriteResult], save_id: str, metadata: Json, run: dict[str, Json] | None
    ) -> dict[int, NodeManifest]:
        """The manifest of each folder, by the rank that publishes it."""
        values = self._merged_values(results)
        manifests = {}
        for publisher, draft in self._drafts.items():
            records = {}
            for rank, files in sorted(draft.files.by_rank.items()):
                for file, record in zip(files, results[rank].records, strict=True):
                    records[file.name] = record
                records.update(results[rank].bases or {})
            catalogue = dataclasses.replace(
                draft.catalogue,
                values={**values, **draft.catalogue.values},
                files=records,
                save_id=save_id,
                metadata=metadata,
                run=run,
            )
            text = encode_manifest(catalogue, data_folder(save_id)).decode()
            manifests[publisher] = NodeManifest(
                text, stored_sizes(records), shared_sizes(records, data_folder(save_id))
            )
        return manifests

    def _merged_values(self, results: Sequence[WriteResult]) -> dict[str, InlineValue]:
        versions: defaultdict[str, dict[int, Json]] = defaultdict(dict)
        for rank, result in enumerate(results):
            for index, tree in result.values.items():
                versions[self.local_plans[rank].schema.values[index].name][rank] = tree
        values, problems = {}, []
        for name, by_rank in versions.items():
            trees = list(by_rank.values())
            try:
                values[name] = InlineValue(merge_trees(trees) if len(trees) > 1 else trees[0])
            except MismatchError as error:
                problems.append(f"{name} differs among the ranks {list_some(by_rank)}: {error}")
        refuse(problems)
        return values
