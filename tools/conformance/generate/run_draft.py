"""A run folder under construction, and the requests to make of it. It checks nothing."""

from typing import Self

from xxhash import xxh3_64_hexdigest

from tools.conformance.corpus import Files, Json
from tools.conformance.generate.coded_draft import SAME, STEP, CodedDraft
from tools.conformance.generate.draft import Draft, compact, seal

RUN_ID = "a1" * 8
OTHER_ID = "b2" * 8
FAR_FUTURE = 32_503_680_000_000  # the year 3000, in milliseconds

RunCase = tuple[Json, Files]


def save_id(folder: str) -> str:
    """The id of the save in a step folder."""
    return xxh3_64_hexdigest(folder.encode())


def saves(*folders: str) -> list[Json]:
    return [{"folder": folder, "id": save_id(folder)} for folder in folders]


def data_of(folder: str) -> str:
    return f"{folder}/data-{save_id(folder)}"


def base_of(folder: str) -> str:
    """The folder of the bases that the save in a step folder wrote."""
    return f"shared/data-{save_id(folder)}"


class RunDraft:
    """Its files are keyed by their paths from the run folder."""

    def __init__(self, *steps: int, with_record: bool = True, **record: Json) -> None:
        """A run whose `steps` were saved in this order."""
        self.files: Files = {}
        self.links: dict[str, str] = {}
        self.requests: list[Json] = []
        self._commit = 0
        self._format = "1.0"
        self._nodes: list[str] = []
        if with_record:
            self.record("shardfmt-run.json", "run", id=RUN_ID, **record)
        for step in steps:
            self.step(step)

    @classmethod
    def of_nodes(cls, *nodes: "RunDraft") -> Self:
        """A node-local run. The folder of the node with rank N lies in it as `node-N`."""
        run = cls(with_record=False)
        for rank, node in enumerate(nodes):
            run._nodes.append(f"node-{rank}")
            run.files |= {f"node-{rank}/{path}": data for path, data in node.files.items()}
        return run

    def step(self, step: int, at: str = "", members: Json = None, **run: Json) -> Self:
        """Add the next commit, in the folder `at`. `members` go into its manifest, the rest into `run`."""
        at = at or f"step-{step}"
        self._commit = run.get("commit", self._commit + 1)
        run = {"id": RUN_ID, "folder": at, "step": step, "commit": self._commit, **run}
        return self.checkpoint(at, {"run": run, **(members or {})})

    def checkpoint(self, at: str, members: Json = None) -> Self:
        draft = Draft(id=save_id(at)).tensor("w", "U16", [2], paths=[f"data-{save_id(at)}/w.safetensors"])
        draft.edit_manifest = lambda manifest: manifest | (members or {})
        self.files |= {f"{at}/{path}": data for path, data in draft.render().items()}
        return self

    def incremental(self, step: int, base: int, at: str = "") -> Self:
        """Add the next commit. It writes a base if `base` is its own step, and else a delta on that one's."""
        at, self._format = at or f"step-{step}", "1.1"
        self._commit += 1
        run = {"id": RUN_ID, "folder": at, "step": step, "commit": self._commit}
        path = f"{base_of(f'step-{base}')}/w.safetensors"
        draft = CodedDraft(id=save_id(at), run=run).tensor("w", "U16", [2], paths=[path])
        if base != step:
            old, base_file = draft.arrays["w"], draft.file(path)
            draft, delta = CodedDraft(id=save_id(at), run=run), f"data-{save_id(at)}/w.coded"
            draft.files[path] = base_file
            draft.coded("w", "U16", old, [SAME], delta).based_on(path, delta)
        for name, data in draft.share(path).render().items():
            self.files[name.replace(f"{STEP}/", f"{at}/")] = data
        return self

    def record(self, path: str, kind: str, **fields: Json) -> Self:
        head = {"format": "shardfmt", "version": "1.0", "required_features": [], "record": kind}
        return self.file(path, seal(compact(head | fields)))

    def marker(self, folder: str, commit: int, **fields: Json) -> Self:
        fields = {"run": RUN_ID, "folder": folder, "commit": commit, **fields}
        return self.record(f"unfinished/{save_id(folder)}.json", "unfinished", **fields)

    def unfinished(self, step: int, **fields: Json) -> Self:
        """Add the next save, with its data and its marker but no manifest."""
        folder = f"step-{step}"
        return self.step(step).without(f"{folder}/manifest.json").marker(folder, self._commit, **fields)

    def aside(self, folder: str, reason: str, **fields: Json) -> Self:
        return self.record(f"set-aside/{folder}.json", "set-aside", reason=reason, **fields)

    def tagged(self, name: str, *folders: str) -> Self:
        return self.record(f"tags/{name}.json", "tag", saves=saves(*folders))

    def file(self, path: str, data: bytes) -> Self:
        self.files[path] = data
        return self

    def without(self, path: str) -> Self:
        del self.files[path]
        return self

    def flipped(self, path: str) -> Self:
        """Change one bit near the end of a file. In a data file, that is in its table of hashes."""
        data = self.files[path]
        return self.file(path, data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])

    def keeps(self, *paths: str) -> Self:
        """The last request must leave these files as they are, although they lie where others are free."""
        self.requests[-1]["kept"] = list(paths)
        return self

    def leaves_no(self, path: str) -> Self:
        self.requests[-1].setdefault("gone", []).append(path)
        return self

    def link(self, name: str, target: str) -> Self:
        self.links[name] = target
        return self

    def ask(self, request: Json, answer: Json, **expected: Json) -> Self:
        self.requests.append({"request": request, **({"answer": answer} if answer else {}), **expected})
        return self

    def lists(self, folders: dict[str, tuple[int, str]]) -> Self:
        return self.ask({"op": "list"}, {"ok": {folder: list(item) for folder, item in folders.items()}})

    def finds(self, which: int | str, folder: str = "", error: str = "", **members: Json) -> Self:
        return self.ask({"op": "find", "which": which, **members}, _answer(folder, error))

    def resumes(self, folder: str | None = None, error: str = "", **members: Json) -> Self:
        return self.ask({"op": "resume", **members}, _answer(folder, error))

    def prunes(self, *gone: str, keep_last: int = 1, set_aside: bool = False, free: Json = ()) -> Self:
        request = {"op": "prune", "keep_last": keep_last, "set_aside": set_aside}
        # A pruner that must delete nothing may say so with an error.
        return self.ask(request, {"ok": None} if gone else None, gone=list(gone), free=list(free))

    def saves(
        self, step: int, folder: str, above: int, writer: str = "a", free: Json = (), **run: Json
    ) -> Self:
        tags = run.pop("tags", [])
        request = {"op": "save", "writer": writer, "step": step, "tags": tags}
        saved = {"step": step, "above": above, **run}
        return self.ask(
            request, {"ok": folder}, saved=saved, free=[*free, *(f"tags/{tag}.json" for tag in tags)]
        )

    def case(self, name: str, rules: list[int], about: str) -> RunCase:
        """The role is the least that can answer all of its requests."""
        operations = {item["request"]["op"] for item in self.requests}
        role = "run-reader"
        if self._nodes:
            role = "run-nodes"
        elif "save" in operations:
            role = "run-writer"
        elif operations & {"prune", "tag"}:
            role = "run-pruner"
        record = {
            "name": f"runs/{name}",
            "about": about,
            "role": role,
            "format": self._format,
            "rules": [f"RUN-{number}" for number in rules],
            "links": self.links,
            "requests": self.requests,
        }
        if self._nodes:
            record["nodes"] = self._nodes
        # A path that starts with ../ lies beside the run.
        return record, {f"run/{path}".removeprefix("run/../"): data for path, data in self.files.items()}


def _answer(result: Json, error: str) -> Json:
    return {"error": error} if error else {"ok": result}
