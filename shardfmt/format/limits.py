"""What a reader refuses, and so what a writer never produces. Each is far above real use.

The limits on dimensions, slice pairs, elements and meshes stand with the types in `shardfmt.layout`.
"""

MAX_MANIFEST_BYTES = 64 << 20  # 8,192 ranks take about a tenth of this
MAX_HEADER_BYTES = 64 << 20
MAX_TABLE_BYTES = 256 << 20  # the block hashes of a file of 8 TiB
MAX_BLOB_BYTES = 1 << 30  # one value or attached file, which is read whole
MAX_JSON_DEPTH = 256
MAX_VALUE_DEPTH = 64  # each level takes up to three levels of JSON
MAX_NAME_BYTES = 4096
MAX_NAME_KEYS = 64
MAX_PATH_BYTES = 1024
MAX_PIECES = 1 << 20  # of one tensor
MAX_PLACED_PAIRS = 1 << 22  # slice pairs, summed over all pieces of all placements
MAX_HINTED_PAIRS = 1 << 22  # those that checking the hints takes
MAX_PER_RANK_KEY_BYTES = 1 << 27  # a per-rank value's name is repeated in the key of each of its items
MIN_BLOCK_BYTES = 1 << 10  # planning the read of a block takes less memory than this
MAX_BLOCK_BYTES = 64 << 20
MAX_CODED_BLOCK_BYTES = 1 << 20  # bounds the memory that decoding one block takes
MAX_INTEGER = (1 << 53) - 1  # what every JSON parser reads exactly
