"""The contents of a folder whose model has an adapter merged into it."""

import re
from collections.abc import Collection, Mapping

from shardfmt.engine.offline.folder import OutputFile
from shardfmt.engine.read.source import Source
from shardfmt.errors import MismatchError, UsageError, list_some
from shardfmt.interop.families.config import CONFIG
from shardfmt.interop.hf import files
from shardfmt.interop.hf.write import HfModel
from shardfmt.interop.model_weights import find_weights
from shardfmt.interop.models.adapter import Adapter
from shardfmt.interop.models.checked import CheckedModel, check_model, refuse_unreadable_weights
from shardfmt.interop.models.lora import AdapterMerge, refuse_unmergeable
from shardfmt.interop.models.whole_model import (
    HEAD_KEY,
    PublishOptions,
    companion_files,
    finish_model,
    keys_to_write,
    streamed,
)
from shardfmt.interop.streamed import StreamedTensor

_EMBEDDING_KEY = re.compile(r"(embed_tokens|embed_in|word_embeddings|wte|shared)\.weight$")
_TOKENIZER_FILE = re.compile(r"token|vocab|merges|\.model|chat_template")


def merged_model(source: Source, adapter: Adapter, options: PublishOptions) -> HfModel:
    """One model of an adapter and the weights under it, which are its own or those of `options.base`."""
    base = options.base or source
    if options.base is None and not adapter.base:
        named = adapter.config.get("base_model_name_or_path")
        hint = f" Its config names {named!r}." if named else ""
        raise UsageError(f"{source.url} holds an adapter without its model; give that as base.{hint}")
    refuse_unmergeable(adapter.config, has_own_base=options.base is None)
    refuse_unreadable_weights(source)
    base_weights = adapter.base if options.base is None else find_weights(base).tensors
    checked = check_model(base, base_weights, options.window)
    merge = AdapterMerge(source, adapter, base, checked)

    _untie_changed(checked, merge.changed)
    tensors = {}
    for key in dict.fromkeys([*keys_to_write(checked, apart=merge.changed), *sorted(merge.changed)]):
        if key in merge.changed:
            tensors[key] = merge.result(key, checked.tensors[key].dtype, options.dtype, options.window)
        else:
            tensors[key] = streamed(base, checked.tensors[key], options.window)
    _follow_vocabulary(checked, tensors)

    companions = companion_files(base, without=files.ADAPTER_CONFIG)
    if options.base is not None:
        companions = _with_own_tokenizer(source, companions)
        checked.notices += [f"in {base.url}: {notice}" for notice in base.catalogue.notices]
    return finish_model(checked, tensors, companions, options)


def _with_own_tokenizer(adapter_source: Source, of_base: dict[str, OutputFile]) -> dict[str, OutputFile]:
    """The base's files, with the tokenizer that the adapter was trained with if that came along."""
    own = companion_files(adapter_source, without=files.ADAPTER_CONFIG)
    own.pop(CONFIG, None)
    if files.has_tokenizer(own):
        of_base = {name: file for name, file in of_base.items() if not _TOKENIZER_FILE.search(name)}
    return of_base | own


def _untie_changed(checked: CheckedModel, changed: Collection[str]) -> None:
    """An adapter on the embedding or on the head leaves the other as it was, which ends their tie."""
    tables = [key for key in changed if HEAD_KEY.search(key) or _EMBEDDING_KEY.search(key)]
    if not tables or not checked.is_tied:
        return
    if not any(HEAD_KEY.search(key) for key in checked.tensors):
        raise UsageError(
            f"the adapter changes {list_some(tables)}, to which {CONFIG} may tie a head that is not stored; "
            "export it unmerged, and merge it with PEFT"
        )
    checked.change_config(tie_word_embeddings=False)
    checked.notices.append(f"the adapter changes {list_some(sorted(tables))}, so the head is no longer tied")


def _follow_vocabulary(checked: CheckedModel, tensors: Mapping[str, StreamedTensor]) -> None:
    """An adapter that was trained with further tokens brings its own, longer embedding and head."""
    tables = {
        key: tensor
        for key, tensor in tensors.items()
        if key.endswith(("embed_tokens.weight", "lm_head.weight"))
    }
    if all(tensor.shape == checked.tensors[key].shape for key, tensor in tables.items()):
        return
    rows = {tensor.shape[0] for tensor in tables.values()}
    if len(rows) > 1:
        raise MismatchError(
            f"with the adapter, {list_some(tables)} would have {list_some(sorted(rows))} rows"
        )
    checked.change_config(vocab_size=rows.pop())
