"""The thresholds of the rules for a live run. A pair is for a warning and then for an error."""

# Reading a run
MIN_TARGETS = 16
CLEAR_AGREEMENT = 0.9  # of the targets with the tokens at one distance
MAJORITY = 0.7  # of the rows, for a fault of the data's format
LEAK = 0.002  # a hidden token's effect over a visible one's. A correct mask gives exactly 0.
PRETRAINED = 0.85  # a trained model's loss over that of uniform guessing, at most
MIN_SAMPLE_TOKENS = 6  # distinct tokens in a generation, to recognise it in a training row
MIN_RESUMED_STEPS = 10  # With fewer, a reset counter cannot be told from a kept one.

# The data arrives
WASTED = 0.2, 0.5  # the share that is padding or truncated, for a note and for a warning
EMPTY_ROWS = 0.1, 0.5
PADDING_IN_LOSS = 0.02, 0.25
VISIBLE_TARGETS = 0.5, 0.95  # left unmasked; BERT leaves a tenth
HIDDEN_TOKENS = 0.75
IDENTICAL_PAIRS = 0.1, 0.5
UNKNOWN_TOKENS = 0.05, 0.5
SHARED_BY_RANKS, SHARED_BY_WORKERS = 0.7, 0.35
CYCLE_REPEATS, REPEATED_BATCHES = 8, 0.4
TRAINED_ANSWERS, CUT_ANSWERS, MISALIGNED_MASKS = 0.1, 0.4, 0.2  # shares of the assistant's turns
HANDFUL = 24  # of rows in a data set
ONE_CLASS, MIN_LABELS = 0.98, 100
FILTERED_AWAY = 0.9  # of a dataset's rows
LOST_LABELS = 0.05, 0.5
MIN_IDS_SEEN = 1500  # Among this many ids of a large vocabulary, some should exceed uint16.
TOKENS_THAT_SHOULD_SHOW_AN_END = 16_000
TRAINED_ROW = 0.3, 4.0  # the range of a trained embedding's size, over the median token's
COMMON_TOKEN = 0.2  # the share of rows that hold it

# Every model understands its input
FIRST_LOSS_EXCESS = 1.5, 3.0  # nats above uniform guessing
LARGE_TABLE = 0.05  # an embedding's scale
LAYER_GAIN = 3.0  # how much a new layer may magnify its input
INITIAL_ADAPTER_EFFECT = 0.5  # over the output of the adapted layer
OTHER_MODEL = 0.1  # the relative difference of outputs, above what quantising gives

# The model can carry a signal
NO_EFFECT = 2e-6
NO_POSITIONS = 1e-4  # the spread of attention scores over their size
DROWNED = 0.1  # the share of the first block's input that tells tokens, or positions, apart
# On the product of queries and keys: with sharp scores, and with any. 1 / sqrt(width) is usual.
SCORE_FACTOR = 0.9, 1.1
SHARP_SCORES, SATURATED_SCORES = 1.5, 6.0  # their spread in a new model
ABSOLUTE_SCORES = 0.5  # the share that changes when query and key move together
WEAK_NORM = 0.1
DROPOUT = 0.5
NOTABLE_ANGLE, ANGLE_ROUNDING = 0.1, 1e-5  # errors in radians; the second is per position
COLLAPSED_ROUTER, MIN_ROUTED_TOKENS = 0.95, 64
ROUTER_PULL = 1e-4  # Below this, a router's "pull" (see observe/routers.py) is no gradient.

# The loss is exact. A cross-entropy has no damping, imbalance or misfit (observe/gradient.py).
DAMPED, IMBALANCED, MISFIT = 0.7, 0.6, 0.25
SAME_LOSS = 5e-5  # the relative difference that rounding in fp32 explains
PLAIN_GRADIENT = 1e-4  # the misfit that rounding in fp32 explains
LABEL_SMOOTHING = 0.3
LOST_UPDATES = 0.2, 0.3  # of all weights
STUCK_TENSOR = 0.5

# The gradient is conserved
RESCALED = 0.02  # by how much a gradient may change without being called rescaled
CANCELLED = 1e-4  # the largest gradient over the largest row weight, below which pairs cancel
NEGLIGIBLE_WEIGHT = 1e-5  # summed over a batch's tokens; a plain mean gives 1
UNEQUAL_MICRO_BATCHES = 1.1  # the ratio of their target counts
UNCENTRED = 0.25  # the sum of one prompt's advantages, over the sum of their sizes
CLIPPED_AWAY = 1e-3  # the gradient at the step, over that after the backward pass
UNTRAINED = 0.05  # the share of the trainable parameters, for an error
IDLE_ADAPTERS = 0.3
UNREACHED = 0.24  # the share of one matrix
MANY_BACKWARDS = 32

# A step's change in the median matrix, over its initial size
UPDATE = 0.6, 1.2
NEGLIGIBLE_UPDATE = 1e-7
# These two hold at width 64. The same step disturbs a wider layer more, by the root of the width.
UPDATE_OF_PRETRAINED, UPDATE_OF_ADAPTER = 0.2, 0.1
STANDSTILL = 0.02  # the least change that all the planned steps together should make
EPSILON = 10.0  # Adam's, over the gradient
DECAY_IN_A_STEP = 0.01  # the share of each weight that decay removes

# What is declared is in effect
PEAK_LR = 0.5, 1.5  # the range of the highest learning rate, over the declared one
MANY_TICKS = 50
EARLY_END, LATE_END, LONG_WARMUP = 0.6, 3.0, 1.5  # a schedule's span over the run's length

# Evaluation measures the model
RANDOM = 1e-4  # how far two equal calls may differ
UNFAMILIAR = 0.6  # its share of familiar pairs of tokens, over that of training rows
EVALUATED_PADDING = 0.1
LEAKY_BATCHES = 0.9  # the share of evaluated batches that hold a trained row
