"""Finds the parts of a nanotron run in a catalogue, whichever format that came from."""

from typing import Any

from shardfmt.engine.source import Source
from shardfmt.errors import DamagedError, UsageError, some
from shardfmt.format.catalogue import Blob, InlineValue, TensorInfo, UnreadableValue
from shardfmt.format.groups import PerGroup
from shardfmt.format.names import split_name
from shardfmt.format.optimizers import STATE
from shardfmt.format.progress import TrainingMetadata, record_from
from shardfmt.format.strict_json import blame
from shardfmt.format.typed import MAX_TYPED_BYTES, read_typed_json
from shardfmt.format.values import PROGRESS_TAG
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.metadata import VERSIONS, Dialect, likely_version
from shardfmt.interop.nanotron.model import EMBEDDING, HEAD, Model
from shardfmt.interop.nanotron.run_config import MAX_CONFIG_BYTES, RunConfig


class Contents:
    """Each part is struck off as it is found, so that what remains can be reported as left behind."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._catalogue = catalogue = source.catalogue
        self._left = dict.fromkeys([*catalogue.tensors, *catalogue.values])
        self.notices = list(catalogue.notices)
        if paths.MODEL_CONFIG not in catalogue.attachments:
            raise self._refusal(
                f"it has no {paths.MODEL_CONFIG} attached, without which nanotron starts afresh"
            )
        model_json = self._attachment(paths.MODEL_CONFIG, MAX_TYPED_BYTES)
        run_yaml = self._attachment(paths.RUN_CONFIG, MAX_CONFIG_BYTES)
        with blame(source.store.url(paths.MODEL_CONFIG)):
            self.model = Model(read_typed_json(model_json))
        with blame(source.store.url(paths.RUN_CONFIG)):
            self.run_config = RunConfig(run_yaml)
        self.weights = self._weights()
        self.groups = self._groups()
        self.state = self._state()
        self.scheduler = self._scheduler()
        self.progress = self._progress()
        self.dialect = self._dialect()
        self.custom = source.decode(InlineValue(catalogue.metadata), "metadata", torch_types=False)
        self._note_the_rest()

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"{self.source.store.url()} cannot be written for nanotron: {reason}. That takes a checkpoint of "
            "nanotron's, or one saved from its model and optimizer; for any other, use the format shardfmt"
        )

    def _attachment(self, name: str, limit: int) -> bytes:
        blob = self._catalogue.attachments.get(name)
        if blob is None:
            return b""
        if self.source.blob_size(blob) > limit:
            raise DamagedError(f"{name} of {self.source.store.url()} is over its limit of {limit} bytes")
        return self.source.blob(blob)

    def _take(self, name: str) -> Any:
        """A common value, or None if there is none."""
        value = self._catalogue.values.get(name)
        if not isinstance(value, InlineValue | Blob):
            return None
        del self._left[name]
        return self.source.decode(value, name, torch_types=False)

    def _weights(self) -> dict[str, TensorInfo]:
        catalogue, weights = self._catalogue, {}
        for name in (*catalogue.tensors, *catalogue.aliases):
            root, *keys = split_name(name)
            if root == paths.MODEL and len(keys) == 1 and (tensor := catalogue.tensor(name)):
                weights[keys[0]] = tensor
                self._left.pop(name, None)
        if self.model.tied and weights.pop(HEAD, weights.get(EMBEDDING)) is not weights.get(EMBEDDING):
            raise self._refusal(
                f"its {paths.MODEL_CONFIG} ties the head, which it stores as a tensor of its own"
            )
        if missing := self.model.missing(weights) if weights else ["any weight"]:
            raise self._refusal(f"under {paths.MODEL}/ it lacks {some(missing)}")
        return weights

    def _groups(self) -> PerGroup | None:
        groups = self._take(paths.GROUPS_VALUE)
        if groups is None:
            self.notices.append(f"there is no {paths.GROUPS_VALUE}, so no optimizer is written")
            return None
        if not isinstance(groups, PerGroup) or not all(type(group) is dict for group, _ in groups.groups):
            raise self._refusal(f"{paths.GROUPS_VALUE} does not hold settings by parameter")
        if unknown := [name for name in groups.by_parameter() if name not in self.weights]:
            raise self._refusal(f"its optimizer trains {some(unknown, 3)}, which its model lacks")
        return groups

    def _state(self) -> dict[str, dict[str, Any]]:
        """For each trained parameter, its tensors and its plain values by their keys."""
        state: dict[str, dict[str, Any]] = (
            {name: {} for name in self.groups.by_parameter()} if self.groups else {}
        )
        for name in self._catalogue.names() if state else ():
            match split_name(name):
                case [paths.OPTIMIZER, kind, parameter, key] if kind == STATE and parameter in state:
                    state[parameter][key] = self._catalogue.tensor(name) or self._take(name)
                    self._left.pop(name, None)
        return state

    def _scheduler(self) -> dict[str, Any] | None:
        for name in (paths.SCHEDULER_VALUE, paths.SCHEDULER_FOLDER):
            if (state := self._take(name)) is not None:
                if type(state) is not dict:
                    raise self._refusal(f"{name} is not a scheduler's state")
                return state
        self.notices.append(f"there is no readable {paths.SCHEDULER_VALUE}, so none is written")
        return None

    def _progress(self) -> TrainingMetadata:
        for name, value in self._catalogue.values.items():
            tagged = (
                isinstance(value, InlineValue) and type(value.tree) is dict and PROGRESS_TAG in value.tree
            )
            if (tagged or name == paths.PROGRESS_VALUE) and type(
                found := self._take(name)
            ) is TrainingMetadata:
                return found
        raise self._refusal("it has no TrainingMetadata, so the step to resume at is unknown")

    def _dialect(self) -> Dialect:
        record = self._take(paths.DIALECT_VALUE)
        if record is None:
            version = likely_version(self.progress, self.model.config)
            self.notices.append(
                f"it is written as nanotron's version {version}, going by its fields; to choose, save "
                f'{{"version": "{version}"}} under the key "{paths.DIALECT_VALUE}"'
            )
            return Dialect(version)
        dialect = record_from(Dialect, record)
        if dialect.version not in VERSIONS:
            raise self._refusal(f"the version under {paths.DIALECT_VALUE!r} must be one of {some(VERSIONS)}")
        return dialect

    def _note_the_rest(self) -> None:
        catalogue = self._catalogue
        files = [name for name in catalogue.attachments if name not in (paths.MODEL_CONFIG, paths.RUN_CONFIG)]
        unread = {
            name: value for name, value in catalogue.values.items() if isinstance(value, UnreadableValue)
        }
        self.notices += [f"{name} is left behind: {value.reason}" for name, value in unread.items()]
        if rest := [name for name in (*self._left, *files) if name not in unread]:
            self.notices.append(f"left behind, since nanotron's format has no place for them: {some(rest)}")
