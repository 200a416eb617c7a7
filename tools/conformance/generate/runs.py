"""The cases about run folders. Each expected answer is written out from spec/run-folder.md."""

from collections.abc import Iterator

from tools.conformance.corpus import Json
from tools.conformance.generate.run_draft import (
    FAR_FUTURE,
    OTHER_ID,
    RUN_ID,
    RunCase,
    RunDraft,
    base_of,
    data_of,
    save_id,
    saves,
)

_NEW_DTYPE = {"dtypes": {"U16": 16, "F6_E3M2": 6}}
_INVALID = {"tensors": [{"name": "w", "dtype": "U16", "placement": 7}]}
_PARTIAL = {"required_features": ["partial"]}
_POSITION = {"episode": 1, "iteration": 2, "consumed_samples": 64, "mixing_ratio": {"web": 0.5}}


def cases() -> Iterator[RunCase]:
    groups = (_order, _damage, _tags, _pruning, _protection, _saving, _shared_files, _thinned)
    for group in (*groups, _overlaps, _nodes):
        yield from group()


def _order() -> Iterator[RunCase]:
    yield RunDraft().resumes(None).finds("latest", error="not_found").case("empty", [1], "No checkpoint yet")

    run = RunDraft(9, 10, 100).file("latest", b"step-9\n").finds("latest", "step-100").finds(10, "step-10")
    run.finds(11, error="not_found").resumes("step-100")
    yield run.case("latest", [3, 21, 23, 25], "Neither the order of names nor the file `latest` counts")

    run = RunDraft(1).checkpoint("step-0002").checkpoint("step-x").checkpoint("step-3.").checkpoint("Step-4")
    run.step(5, "step-7").file("step-8", b"a file").file("manifest.json", b'{"files": []}')
    run.lists({"step-1": (1, "live"), "step-0002": (2, "superseded"), "step-7": (5, "live")})
    yield run.case("names", [1, 4, 7, 10], "What is a step folder, and which step it holds")

    run = RunDraft(100, 200, 300).step(200, "step-200.1").step(250)
    statuses = {"step-100": (100, "live"), "step-200": (200, "superseded"), "step-300": (300, "superseded")}
    run.lists(statuses | {"step-200.1": (200, "live"), "step-250": (250, "live")})
    run.finds(200, "step-200.1").finds(300, error="not_found").resumes("step-250")
    yield run.case(
        "rollback", [14, 15, 17], "A later commit supersedes higher steps, with no record to say so"
    )

    run = RunDraft(10).step(5, id=OTHER_ID, commit=8).step(20, id=OTHER_ID).step(30, folder="step-3")
    statuses = {"step-5": (5, "live"), "step-10": (10, "live")}
    run.lists(statuses | {"step-20": (20, "superseded"), "step-30": (30, "superseded")})
    yield run.case(
        "copied-in", [12, 14], "Another run's checkpoints, and one that was renamed, count as commit 0"
    )

    run = (
        RunDraft(with_record=False).step(7, id=OTHER_ID, commit=2).step(3, commit=5).finds("latest", "step-3")
    )
    yield run.case("no-record", [1, 11], "Without its record, a run is that of its greatest commit")

    run = RunDraft(origin="here", earlier_origins={"before": 1})
    run.step(100, origin="before").step(1000, origin="here", commit=2)
    run.step(130, origin="fork", commit=4).step(140, origin="before", commit=5)
    run.finds("latest", "step-1000").prunes("step-100")
    yield run.case("fork", [12, 31, 44], "Checkpoints of a fork have the run's id, and count as copied in")

    run = RunDraft()
    for step, loss in enumerate([2, 1, "nan", 1, "inf"], 1):
        run.step(step, metrics={"loss": loss})
    run.step(6).finds("best", "step-4", metric="loss", mode="min").finds(
        "best", "step-5", metric="loss", mode="max"
    )
    run.finds("best", error="not_found", metric="other", mode="min")
    yield run.case("best", [9, 24], "A tie, NaN, infinity and a missing metric")

    run = RunDraft(1).unfinished(2).step(3).without("step-3/manifest.json").marker("step-3", 3, run=OTHER_ID)
    run.marker("step-1", 1).lists(
        {"step-1": (1, "live"), "step-2": (2, "unfinished"), "step-3": (3, "foreign")}
    )
    yield run.resumes("step-1").case("no-manifest", [8, 29], "Data with our marker, and with another run's")

    run = RunDraft(1).record(
        "positions/step-1/replica-0.json", "position", step=1, replica=0, position=_POSITION
    )
    run.record("positions/step-1/replica-1.json", "position", step=1, replica=0, position=_POSITION)
    for replica, answer in enumerate([{"ok": _POSITION}, {"error": "damaged"}, {"error": "not_found"}]):
        run.ask({"op": "position", "step": 1, "replica": replica}, answer)
    yield run.case("positions", [39], "A position, one in the wrong place, and none")

    run = RunDraft(1, 2).file("shardfmt-index.json", b"not an index").resumes("step-2")
    yield run.case("index", [57], "Nothing depends on the index")


def _damage() -> Iterator[RunCase]:
    run = (
        RunDraft(1, 2)
        .flipped("step-2/manifest.json")
        .lists({"step-1": (1, "live"), "step-2": (2, "damaged")})
    )
    run.finds("latest", error="damaged").resumes("step-1")
    yield run.case("damaged-manifest", [17, 21, 22], "Only a resume passes over damage that no record names")

    run = RunDraft(1, 2, 3).flipped(f"{data_of('step-3')}/w.safetensors").resumes("step-2")
    yield run.case("damaged-data", [22], "A resume falls back")

    run = RunDraft(1, 2).aside("step-2", "damaged").finds("latest", "step-1").resumes("step-2")
    yield run.case("repaired", [17, 21, 22], "A resume tries again what was recorded as damaged")

    run = RunDraft(1).flipped("step-1/manifest.json").resumes(error="damaged")
    yield run.case("all-damaged", [22], "It is not a fresh run")

    run = RunDraft(1).without("step-1/manifest.json").resumes(error="damaged")
    yield run.case("half-copied", [22], "A step folder that nothing accounts for is not a fresh run")

    run = RunDraft(1).step(2, metrics={"loss": "low"}).step(3, commit=0)
    run.lists({"step-1": (1, "live"), "step-2": (2, "damaged"), "step-3": (3, "damaged")})
    yield run.case("bad-run-member", [9, 10], "A `run` that breaks its table is damage")

    run = RunDraft(1, 2, 3).aside("step-3", "damaged").flipped("set-aside/step-3.json")
    run.aside("step-2", "superseded", id=save_id("an earlier save"), later_member=True)
    run.lists({"step-1": (1, "live"), "step-2": (2, "live"), "step-3": (3, "superseded")})
    yield run.case(
        "records", [5, 17], "A damaged record, and one about an earlier save with an unknown member"
    )

    run = RunDraft(1).step(2, members={"version": "2.0"}).resumes(error="too_new").prunes(set_aside=True)
    yield run.case("newer-manifest", [6], "A later major version is no reason to fall back or to delete")

    run = RunDraft(1, 2).aside("step-2", "damaged", required_features=["unknown"]).resumes(error="too_new")
    yield run.case("newer-record", [6], "A record that needs an unknown feature")

    run = RunDraft(1).step(2, members=_NEW_DTYPE).resumes(error="too_new")
    yield run.case("newer-dtype", [41], "An unknown dtype is no reason to fall back")

    run = RunDraft(1).link("step-2", "../volume/step-2").resumes(error="unreachable")
    run.finds("latest", error="unreachable").finds(1, "step-1")
    yield run.lists({"step-1": (1, "live"), "step-2": (2, "unreachable")}).case(
        "broken-link", [43], "No target"
    )

    run = RunDraft(1, 2).marker("step-2", 2, writer="a").without(f"{data_of('step-2')}/w.safetensors")
    run.lists({"step-1": (1, "live"), "step-2": (2, "unfinished")}).finds("latest", "step-1")
    yield run.case("revoked", [55], "A stalled writer has published its manifest after its data was cleared")


def _tags() -> Iterator[RunCase]:
    run = (
        RunDraft(1, 2).unfinished(3).tagged("pending", "step-3", "step-1").tagged("moved", "step-2", "step-1")
    )
    run.record("tags/reused.json", "tag", saves=[{"folder": "step-2", "id": save_id("an earlier save")}])
    run.tagged("latest", "step-1").finds("pending", "step-1").finds("moved", "step-2")
    run.finds("reused", error="not_found").finds("latest", "step-2")
    yield run.case("tags", [26, 27, 28], "A tag leads to the first of its saves that is committed")

    run = RunDraft(1, 2, 3).tagged("mine", "step-1").flipped("tags/mine.json").finds("mine", error="damaged")
    yield run.prunes().case("damaged-tag", [5], "Nothing is pruned, since the tag may lead anywhere")

    run = RunDraft(1, 2, 3).tagged("mine", "step-2")
    run.record(f"unfinished/{OTHER_ID}.deletion", "deletion", saves=saves("step-1"), expires=FAR_FUTURE)
    run.record(f"unfinished/{RUN_ID}.deletion", "deletion", saves=saves("step-2"), expires=1)
    run.ask({"op": "tag", "name": "mine", "which": 1}, {"error": "not_found"})
    run.ask({"op": "tag", "name": "new", "which": 2}, {"ok": None}).finds("new", "step-2")
    yield run.case("tag-too-late", [48, 50], "A notice of deletion refuses a tag, until it expires")


def _pruning() -> Iterator[RunCase]:
    draft = ".shardfmt-0123456789abcdef.tmp"
    run = (
        RunDraft(1, 2, 3).file("notes.txt", b"x").file("step-1/scores.txt", b"x").file(f"step-1/{draft}", b"")
    )
    run.file("step-1/.other.tmp", b"").checkpoint("step-1-backup")
    run.prunes("step-1/manifest.json", data_of("step-1"), keep_last=2, free=[f"step-1/{draft}"])
    yield run.case("prune", [4, 32, 33], "Only the manifest and the data of a save are deleted")

    run = RunDraft(500, 100, 600).prunes("step-100")
    run.lists({"step-500": (500, "superseded"), "step-600": (600, "live")}).prunes("step-500", set_aside=True)
    yield run.case("prune-successor", [18, 20], "A checkpoint stays superseded when its successor is deleted")

    run = (
        RunDraft(1).unfinished(2).unfinished(9).step(3).without("step-3/manifest.json").step(5).unfinished(4)
    )
    run.prunes(keep_last=2, free=["step-2"]).prunes(keep_last=2, set_aside=True, free=["step-2", "step-9"])
    yield run.case("remains", [30], "A later commit, and data with no marker, are never remains")

    run = RunDraft(1, 2)
    for step in (1, 2, 3):
        run.record(
            f"positions/step-{step}/replica-0.json", "position", step=step, replica=0, position=_POSITION
        )
    run.prunes("step-1", free=["positions/step-1"])
    yield run.case("prune-positions", [40], "The positions of the latest step and of later ones stay")

    run = _node(1, 2).prunes()
    yield run.case("one-node", [37], "A pruner that sees one node's part deletes nothing")

    run = RunDraft(1, 2).marker("step-2", 2, writer="a").prunes()
    yield run.case("prune-revoked", [55], "The latest has lost its lease, so its data may be about to go")


def _protection() -> Iterator[RunCase]:
    run = (
        RunDraft(1, 2)
        .checkpoint("step-0")
        .step(3, "../archive", folder="step-3")
        .link("step-3", "../archive")
    )
    run.step(4).tagged("mine", "step-1").prunes("step-2", set_aside=True)
    yield run.case("protected", [31], "What is tagged, copied in or behind a link stays")

    run = RunDraft(1, 2, 3).record(f"holds/{RUN_ID}.json", "hold", saves=saves("step-1"), expires=FAR_FUTURE)
    run.record(f"holds/{OTHER_ID}.json", "hold", saves=saves("step-2"), expires=1)
    run.prunes("step-2", free=[f"holds/{OTHER_ID}.json"])
    yield run.case("holds", [31, 48], "A hold keeps its checkpoint until it expires")

    run = RunDraft(1).step(2, members=_NEW_DTYPE).step(3).step(9, members=_NEW_DTYPE)
    run.step(4, members={"blocks": {"algorithm": "unknown", "size": 1024}}).step(5)
    run.prunes("step-1", keep_last=2, set_aside=True)
    yield run.case("prune-too-new", [31, 41], "What is too new stays, and takes no place among the last")

    run = RunDraft(1, 2).step(3, members=_INVALID).step(4).prunes("step-1", keep_last=2)
    yield run.case(
        "prune-invalid", [42], "A manifest that is sealed but invalid takes no place among the last"
    )


def _saving() -> Iterator[RunCase]:
    run = (
        RunDraft(with_record=False)
        .file("notes.txt", b"x")
        .saves(0, "step-0", above=0)
        .finds("latest", "step-0")
    )
    yield run.case("first-save", [7, 9, 11], "It writes the run's record")

    run = (
        RunDraft(1).step(5, commit=40).unfinished(9).saves(6, "step-6", above=41, id=RUN_ID, free=["step-9"])
    )
    yield run.case("next-commit", [13], "Its commit exceeds those of checkpoints and markers")

    run = RunDraft(1, 5).step(5, "step-5.1").without("step-5.1/manifest.json").aside("step-5.2", "superseded")
    run.saves(5, "step-5.3", above=2).finds(5, "step-5.3")
    yield run.case("next-attempt", [16], "It takes the lowest attempt whose folder is free")

    run = RunDraft(1, 2, 3).flipped("step-3/manifest.json").saves(2, "step-2.1", above=2).resumes("step-2.1")
    yield run.case("save-after-damage", [15, 19], "The damaged checkpoint stays as it is")

    run = (
        RunDraft(1)
        .tagged("mine", "step-1")
        .saves(2, "step-2", above=1, tags=["mine"])
        .finds("mine", "step-2")
    )
    yield run.case("save-with-tag", [28], "The tag moves with the commit")

    run = (
        RunDraft(origin="elsewhere").step(1, origin="elsewhere").saves(2, "step-2", above=1).prunes("step-1")
    )
    yield run.case("moved", [45], "A run that was moved keeps its checkpoints")

    run = RunDraft(1).resumes("step-1", writer="old").saves(2, "step-2", above=1, writer="old")
    run.resumes("step-2", writer="new").saves(9, "step-9", above=2, writer="new")
    run.ask({"op": "save", "writer": "old", "step": 3, "tags": []}, {"error": "refused"}).finds(
        "latest", "step-9"
    )
    run.resumes("step-9", writer="old").saves(10, "step-10", above=3, writer="old")
    yield run.case("stale-writer", [51], "A writer is refused once another has committed, until it restores")


def _two_bases() -> RunDraft:
    """Steps 1 and 3 wrote bases, and steps 2 and 4 are deltas on them."""
    return (
        RunDraft().incremental(1, base=1).incremental(2, base=1).incremental(3, base=3).incremental(4, base=3)
    )


def _shared_files() -> Iterator[RunCase]:
    first, second = base_of("step-1"), base_of("step-3")
    run = _two_bases().flipped(f"{second}/w.safetensors")
    yield run.resumes("step-2").case("damaged-base", [22], "A resume falls back past every step on a base")

    run = _two_bases().file("shared/notes.txt", b"x").prunes("step-1", keep_last=3)
    run.prunes("step-2", "step-3", free=[first]).resumes("step-4")
    yield run.case("prune-shared", [4, 59], "A base outlives the step that wrote it, while another lists it")

    run = _two_bases().incremental(2, base=1, at="backup").prunes("step-1", "step-2", "step-3")
    yield run.case("shared-by-copy", [59], "A manifest outside the step folders keeps its base too")

    run = RunDraft(1, 2).checkpoint("shared").prunes("step-1")
    yield run.case("called-shared", [4, 59], "The data of a user's checkpoint in `shared` is no base")

    run = _two_bases().flipped("step-2/manifest.json").prunes("step-1", "step-3")
    yield run.case("shared-by-damaged", [59], "A damaged manifest may need any base")

    run = _two_bases().incremental(5, base=5).without("step-5/manifest.json").marker("step-5", 5, writer="a")
    run.file(f"unfinished/{save_id('step-5')}.lease", b"").prunes("step-1", "step-2", "step-3")
    yield run.case("shared-in-progress", [60], "No base is deleted while a save has its lease")


def _thinned() -> Iterator[RunCase]:
    run = RunDraft(1).step(2, thinned=True).step(3).flipped(f"{data_of('step-3')}/w.safetensors")
    run.finds(2, "step-2").resumes("step-1")
    yield run.case("thinned", [63], "A thinned step is found by its number, and a resume passes over it")

    run = RunDraft().step(1, thinned=True).step(2).flipped("step-2/manifest.json").resumes(error="damaged")
    yield run.case("only-thinned", [63], "A run with nothing but thinned steps left is not a fresh one")

    unlisted = f"{data_of('step-1')}/optimizer.safetensors"
    run = RunDraft().step(1, thinned=True).step(2).marker("step-1", 1).file(unlisted, b"x")
    run.prunes(keep_last=2, free=[unlisted]).finds(1, "step-1")
    yield run.case("half-thinned", [61], "A killed pruner's marker puts only the unlisted files at risk")


def _overlaps() -> Iterator[RunCase]:
    """What programs that work on a run at once leave for each other to find."""
    notice = f"unfinished/{OTHER_ID}.deletion"
    run = RunDraft(1, 2, 3).without("step-3/manifest.json").aside("step-2", "superseded")
    yield run.finds("latest", "step-1").case("no-successor", [46], "A reader stops when nothing changes")

    run = RunDraft(1, 2).without(f"{data_of('step-2')}/w.safetensors")
    run.record(notice, "deletion", saves=saves("step-2"), expires=FAR_FUTURE)
    run.resumes(error="not_found").leaves_no("set-aside")
    yield run.case("gone", [47], "A missing file is no damage while a notice of deletion names its save")

    run = RunDraft(1, 2).prunes("step-1").leaves_no("unfinished")
    yield run.case("own-notice", [32, 49], "A pruner that is done leaves neither its marker nor its notice")

    run = RunDraft(1, 2, 3).record(notice, "deletion", saves=saves("step-2"), expires=FAR_FUTURE)
    run.prunes("step-1", keep_last=2, set_aside=True).keeps(notice)
    yield run.case("other-notice", [49], "Another pruner's notice stays while its save is whole")

    run = RunDraft(1).record(notice, "deletion", saves=saves("step-2"), expires=FAR_FUTURE)
    run.saves(2, "step-2.1", above=1)
    yield run.case("noticed-folder", [16, 49], "A slow pruner may yet delete in the folder that it named")

    run = RunDraft().step(5, writer="old").step(6, writer="new", commit=1_000_001)
    run.step(4, writer="old", commit=2).step(9, writer="old", commit=3).resumes("step-6")
    yield run.case("late-commit", [52], "What a stalled writer commits after a takeover comes before it")

    run = RunDraft(1).resumes("step-1", writer="old").saves(2, "step-2", above=1, writer="old")
    run.resumes("step-2", writer="new").saves(3, "step-3", above=2, writer="new", tags=["mine"])
    request = {"op": "save", "writer": "old", "step": 4, "tags": ["mine"]}
    run.ask(request, {"error": "refused"}, free=["tags/mine.json"]).finds("mine", "step-3")
    yield run.case("refused-tag", [54], "A save that is refused moves no tag")

    run = RunDraft(1, 2).unfinished(3, writer="a").prunes("step-1", set_aside=True, free=["step-3"])
    run.keeps(f"unfinished/{save_id('step-3')}.json")
    yield run.case("revoked-marker", [56], "Its writer may have stalled, and may yet publish a manifest")


def _node(*steps: int, **members: Json) -> RunDraft:
    """One node's folder. `members` go into the manifest of its last step."""
    node = RunDraft()
    for step in steps:
        node.step(step, members=_PARTIAL | (members if step == steps[-1] else {}))
    return node


def _nodes() -> Iterator[RunCase]:
    run = RunDraft.of_nodes(_node(1, 2), _node(1, 2)).resumes("step-2")
    run.prunes("node-0/step-1", "node-1/step-1")
    yield run.case("nodes", [34], "Every node has both steps")

    run = RunDraft.of_nodes(_node(1, 2), _node(1, 2, id=OTHER_ID)).resumes("step-1")
    yield run.case("nodes-two-saves", [34], "The nodes have different saves in one step folder")

    run = RunDraft.of_nodes(_node(1, 2, 3, 4), _node(1, 2, 3, 4).tagged("mine", "step-1"))
    run.prunes("node-0/step-2", "node-1/step-2", keep_last=2)
    yield run.case("nodes-tag", [34], "One node's tag keeps the step on all")

    first = _node(1, 2, 3).aside("step-2", "damaged")
    second = _node(1, 2, 3).aside("step-2", "superseded").aside("step-3", "superseded")
    run = RunDraft.of_nodes(first, second).resumes("step-2")
    yield run.case("nodes-records", [34], "One node's record counts for all, and the lowest rank's stands")

    run = RunDraft.of_nodes(_node(1), _node().unfinished(1)).resumes(None)
    yield run.case("nodes-unfinished", [35], "A save that only one node has published, with a marker")

    run = RunDraft.of_nodes(_node(1), _node()).resumes(error="damaged")
    yield run.case("nodes-lost", [35], "Without a marker, a step that a node lacks is damaged")

    run = RunDraft.of_nodes(_node(1, 2, 3), _node(1, 2, 3).without("step-2/manifest.json"))
    yield run.prunes(keep_last=2).case("nodes-damaged", [35], "A damaged step takes no place among the last")

    run = RunDraft.of_nodes(_node(1, 2).file("keeper", b"1"), _node(1, 2).file("keeper", b"7"))
    run.prunes("node-0/step-1", "node-1/step-1")
    yield run.case("nodes-keeper", [38], "The file `keeper` of an earlier operation means nothing")
