"""A wrapper's prefix is told from a model's own, for the names that transformers really gives."""

import pytest
import torch
import transformers

from shardfmt.interop.models.wrappers import outer_prefix


def names_and_config(class_name):
    kind = getattr(transformers, class_name)
    config = kind.config_class(architectures=[class_name])
    with torch.device("meta"):
        return list(kind(config).state_dict()), config.to_dict()


@pytest.mark.parametrize("prefix", ["", "net.", "model."])
@pytest.mark.parametrize(
    "class_name",
    [
        "BartForSequenceClassification",
        "Blip2ForConditionalGeneration",
        "Dinov2Backbone",
        "Gemma4Model",
        "ModernBertForMaskedLM",
        "PPOCRV5MobileRecModel",
        "RTDetrForObjectDetection",
        "XLMRobertaModel",
        "XLNetLMHeadModel",
    ],
)
def test_exactly_the_wrappers_prefix_is_found(class_name, prefix):
    names, config = names_and_config(class_name)
    assert outer_prefix([prefix + name for name in names], config) == prefix


@pytest.mark.parametrize(
    "class_name",
    ["BltForCausalLM", "Gemma4ForConditionalGeneration", "MarianMTModel", "SeamlessM4TModel"],
)
def test_a_trunk_keeps_its_name_where_a_tied_head_is_left_out(class_name):
    names, config = names_and_config(class_name)
    names.remove("lm_head.weight")
    assert outer_prefix(names, config) == ""
