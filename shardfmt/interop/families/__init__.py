"""Model families as data, and conversion between the layouts in which programs store them.

`table` lists the families, `architecture` gives one model's parameters under canonical names, and `layouts`
says how a program renames, fuses and reorders those. `convert` goes from one layout to another by making
`view`s, so no tensor is read until somebody streams it.
"""
