"""Bounds far beyond real use, which turn a slip of the hand into a message. docs/limits.md lists them."""

FILE_BYTES = 2**20  # of a plan or cluster file
CONFIG_BYTES = 2**24  # of a config.json, which may name many thousands of labels
NESTING = 32
LAYERS = 2**12
RANKS = 2**20
LOCAL_RANKS = 64  # that `verify` starts
MICROBATCHES = 2**14
NUMBER = 2**60  # any other, so that products of a few stay inside a float

# A larger call overflows the size of a tensor.
PRICED = {"batch": 2**20, "seq_len": 2**25, "global_tokens": 2**36}
