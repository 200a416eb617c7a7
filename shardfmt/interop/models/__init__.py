"""Recognises the model in a checkpoint of any format, and gives it as another program needs it.

`find` tells the family and the layout. `views` serves load, diff and average, `for_nanotron` a reshard to
nanotron's format, and `publish` the export of a Hugging Face folder.
"""
