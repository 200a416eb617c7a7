"""Finds the parts of a nanotron run in a catalogue, whichever format that came from."""

from collections.abc import Iterator
from typing import Any

from shardfmt.engine.read.source import Source
from shardfmt.errors import UsageError, list_some
from shardfmt.format.catalogue import Blob, InlineValue, TensorInfo, UnreadableValue
from shardfmt.format.names import split_name
from shardfmt.format.optimizers import MASTER, STATE
from shardfmt.format.param_groups import PerGroup
from shardfmt.format.strict_json import reading_file
from shardfmt.format.training_metadata import TrainingMetadata, record_from
from shardfmt.format.values import PROGRESS_TAG
from shardfmt.interop.families.config import CONFIG, config_location, read_config
from shardfmt.interop.hf.files import companions
from shardfmt.interop.nanotron import paths
from shardfmt.interop.nanotron.metadata import VERSIONS, Dialect, likely_version, starting_progress
from shardfmt.interop.nanotron.model import EMBEDDING, HEAD, Model
from shardfmt.interop.nanotron.run_config import read_run_config


class NanotronContents:
    """The weights, optimizer, scheduler and progress of a source, as nanotron's files need them.

    Each part is struck off as it is found, so that what remains can be reported as left behind.

    Attributes:
        weights: By parameter. A tied head is not among them.
        groups: The optimizer's settings, or None if there is no optimizer.
        state: For each trained parameter, its tensors and its plain values by their keys.
        companions: The attached files of a tokenizer, which are copied along.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._catalogue = catalogue = source.catalogue
        self._left = dict.fromkeys([*catalogue.tensors, *catalogue.values])
        self.notices = list(catalogue.notices)
        settings = read_config(source, paths.MODEL_CONFIG)
        if settings is None:
            raise self._refusal(
                f"it has no {paths.MODEL_CONFIG} attached, without which nanotron starts afresh"
            )
        with reading_file(config_location(source, paths.MODEL_CONFIG)):
            self.model = Model(settings)
        self.run_config = read_run_config(source)
        self.weights = self._weights()
        self.groups = self._groups()
        self.state = self._state()
        self.has_masters = any(MASTER in entry for entry in self.state.values())
        self.scheduler = self._scheduler()
        progress = self._progress()
        self.progress = progress or starting_progress(self.model.config)
        self.dialect = self._dialect(is_resumed=progress is not None)
        self.notices += self._absences(is_resumed=progress is not None)
        self.custom = source.decode(InlineValue(catalogue.metadata), "metadata", torch_types=False)
        self.companions = [name for name in companions(source) if name != CONFIG and "/" not in name]
        self._note_the_rest()

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(
            f"{self.source.store.url()} cannot be written for nanotron: {reason}. That takes a checkpoint of "
            f"nanotron's, one saved from its model and optimizer, or a model with its {CONFIG}; for any "
            "other, use the format shardfmt"
        )

    def _take(self, name: str) -> Any:
        """Strike off a value that all ranks share, and decode it. None if there is none."""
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
        if self.model.tied and HEAD in weights and weights.pop(HEAD) is not weights.get(EMBEDDING):
            raise self._refusal(
                f"its {paths.MODEL_CONFIG} ties the head, which it stores as a tensor of its own"
            )
        if not weights:
            raise self._refusal(f"it has no weights under {paths.MODEL}/")
        if missing := self.model.missing(weights):
            raise self._refusal(f"under {paths.MODEL}/ it lacks {list_some(missing)}")
        return weights

    def _groups(self) -> PerGroup | None:
        groups = self._take(paths.GROUPS_VALUE)
        if groups is None:
            return None
        if not isinstance(groups, PerGroup) or not all(type(group) is dict for group, _ in groups.groups):
            raise self._refusal(f"{paths.GROUPS_VALUE} does not hold settings by parameter")
        if unknown := [name for name in groups.by_parameter() if name not in self.weights]:
            raise self._refusal(f"its optimizer trains {list_some(unknown, 3)}, which its model lacks")
        return groups

    def _state(self) -> dict[str, dict[str, Any]]:
        if self.groups is None:
            return {}
        state: dict[str, dict[str, Any]] = {name: {} for name in self.groups.by_parameter()}
        for name in self._catalogue.names():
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
        return None

    def _progress(self) -> TrainingMetadata | None:
        """None for weights alone, from which a new run starts."""
        for name, value in self._catalogue.values.items():
            is_tagged = (
                isinstance(value, InlineValue) and type(value.tree) is dict and PROGRESS_TAG in value.tree
            )
            if is_tagged or name == paths.PROGRESS_VALUE:
                found = self._take(name)
                if type(found) is TrainingMetadata:
                    return found
        if self.groups is not None or self.scheduler is not None:
            raise self._refusal("it has no TrainingMetadata, so the step to resume at is unknown")
        return None

    def _absences(self, is_resumed: bool) -> Iterator[str]:
        if not is_resumed:
            yield (
                "these are weights alone: to start a run from them, set model.init_method.path to the folder"
            )
            return
        if self.groups is None:
            yield f"there is no {paths.GROUPS_VALUE}, so no optimizer is written"
        if self.scheduler is None:
            yield f"there is no readable {paths.SCHEDULER_VALUE}, so none is written"

    def _dialect(self, is_resumed: bool) -> Dialect:
        record = self._take(paths.DIALECT_VALUE)
        if record is None:
            version = likely_version(self.progress, self.model.config)
            if is_resumed:
                self.notices.append(
                    f"it is written as nanotron's version {version}, going by its fields; to choose, save "
                    f'{{"version": "{version}"}} under the key "{paths.DIALECT_VALUE}"'
                )
            return Dialect(version)
        dialect = record_from(Dialect, record)
        if dialect.version not in VERSIONS:
            raise self._refusal(
                f"the version under {paths.DIALECT_VALUE!r} must be one of {list_some(VERSIONS)}"
            )
        return dialect

    def _note_the_rest(self) -> None:
        catalogue = self._catalogue
        written = (paths.MODEL_CONFIG, paths.RUN_CONFIG, *self.companions)
        files = [name for name in catalogue.attachments if name not in written]
        unread = {
            name: value for name, value in catalogue.values.items() if isinstance(value, UnreadableValue)
        }
        self.notices += [f"{name} is left behind: {value.reason}" for name, value in unread.items()]
        if rest := [name for name in (*self._left, *files) if name not in unread]:
            self.notices.append(
                f"left behind, since nanotron's format has no place for them: {list_some(rest)}"
            )
