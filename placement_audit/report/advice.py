"""The advice that `audit`, `diagnose` and `doctor` share. It needs no TensorFlow.

None of it was tried on the user's model, so none is `verified` and none has the effect `same`. Code tells one piece
from another by its `id`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from placement_audit.codes import MAX_NEGLIGIBLE_SHARE
from placement_audit.report.model import Rank, Report, Suggestion
from placement_audit.report.records import with_suggestions
from placement_audit.support import phrases
from placement_audit.support.phrases import ADDED_LINE
from placement_audit.targets.defects import Fix

LINE = "enable-rewrites"  # the id of all advice to call `enable_rewrites()`

# The estimates are rough, and a millisecond is lost among a step's other overheads.
MIN_SPEEDUP = 1.5
MIN_SECONDS_SAVED = 0.001
MAX_SLOWDOWN = 1.1

# The package's own tools.

AUDIT = Suggestion(
    "audit the model, which knows each op's dtype, layer and line, and finds every conflict at once",
    "import placement_audit\nprint(placement_audit.audit(model, x, y))",
    id="audit",
)
DOCTOR = Suggestion(
    "check that TensorFlow, the GPU's plugin or drivers and Python go together", "placement-audit doctor", id="doctor"
)


def enable_rewrites(op_types: Sequence[str]) -> Suggestion:
    """For op types that `enable_rewrites()` replaces."""
    return Suggestion(
        f"replace {phrases.join_truncated(op_types, 4)} with ops that work on the GPU, as the program runs",
        ADDED_LINE,
        detail="`placement-audit check --rewrite train.py` shows what it replaces, and what it cannot.",
        id=LINE,
    )


def title_of_line(findings: int) -> str:
    """For the one suggestion that so many findings share."""
    what = f"{findings} of these findings" if findings > 1 else "the finding"
    return f"add one line, `enable_rewrites()`, which fixes {what} as the program runs"


FASTER_WITH_LINE = Suggestion(
    "add one line, `enable_rewrites()`, which is estimated to make the step faster",
    ADDED_LINE,
    detail="The model, and what it saves, stay as they are. `placement-audit compare --rewrite` measures the gain.",
    id=LINE,
    rank=Rank.LINE,
)


def line_is_faster(report: Report) -> bool:
    before, after = report.seconds, report.seconds_with_rewrites
    if before is None or after is None or report.verdict == "fails":
        return False
    return before >= max(MIN_SPEEDUP * after, after + MIN_SECONDS_SAVED)


def is_slower(seconds: float | None, than: Report) -> bool:
    """Whether a change after which the step would take this long is estimated to cost time."""
    if seconds is None or than.seconds is None or than.verdict == "fails":
        return False
    return seconds > MAX_SLOWDOWN * than.seconds


def for_fix(fix: Fix, remark: str = "") -> Suggestion:
    """A way around one of the plugin's defects."""
    return Suggestion(
        fix.title,
        fix.snippet,
        effect="unknown" if fix.same_numbers else "changes-training",
        detail=f"{fix.detail} {remark}".strip(),
        id=LINE if fix.rewrite else fix.name,
        rank=Rank.LINE if fix.rewrite else Rank.OTHER,
    )


def for_program_with_line(report: Report) -> Report:
    """The report on a program that calls `enable_rewrites()`, if not in time for each step."""
    title = "move your `enable_rewrites()` before this step, and leave it enabled: it was not in force here"
    return with_suggestions(report, lambda each: replace(each, title=title, snippet="") if each.id == LINE else each)


def without(report: Report, followed: str) -> Report:
    """The report without the advice that has this id."""
    return with_suggestions(report, lambda each: None if each.id == followed else each)


# Running on the CPU.

HIDE_GPU = Suggestion(
    "run on the CPU alone, by hiding the GPU",
    'import tensorflow as tf\ntf.config.set_visible_devices([], "GPU")  # first thing, before any tensor or model',
    detail='Do not wrap only `fit` in `tf.device("CPU")`: the weights would stay on the GPU, and the step can fail. '
    "With the GPU hidden an audit has nothing to judge, and says `no-gpu`.",
    id="hide-gpu",
)
FASTER_ON_CPU = replace(HIDE_GPU, title="run on the CPU alone, which is estimated to be faster", rank=Rank.FIRST)
RUN_ON_CPU = replace(HIDE_GPU, title="as a last resort, run on the CPU by hiding the GPU")
MEASURE = Suggestion(
    "placement-audit has no fix for this; on the Mac, `placement-audit compare` shows whether the GPU is still faster",
    id="measure",
)
ACCEPT_NEGLIGIBLE = Suggestion(
    f"leave it, and accept fallbacks this small with min_share={MAX_NEGLIGIBLE_SHARE:g}", id="accept-negligible"
)
INTO_THE_PIPELINE = Suggestion(
    "move this out of the model and into the tf.data pipeline: it depends on the inputs alone",
    detail="There it runs on the CPU while the GPU works on the batch before.",
    id="into-the-pipeline",
)

TRY_WITHOUT_GPU = replace(HIDE_GPU, title="hide the GPU, to learn whether the crash is its doing")

# Crashes and installations.

SMALLER_BATCH = Suggestion(
    "use a smaller batch or smaller inputs",
    "model.fit(x, y, batch_size=batch_size // 2)",
    detail="Activity Monitor shows whether memory runs out.",
    id="smaller-batch",
)
RUN_AS_SCRIPT = Suggestion(
    "run the same code as a script, which shows the last lines before the crash",
    "python -X faulthandler train.py 2>&1 | placement-audit diagnose",
    id="run-as-script",
)
UPDATE_MACOS = Suggestion("update macOS", id="update-macos")
NUMPY_1 = Suggestion("install NumPy 1", 'python -m pip install "numpy<2"', id="numpy-1")


def avoid_kernel(op: str) -> Suggestion:
    """For an op whose GPU kernel crashed."""
    return Suggestion(
        f"avoid {op}: change the layer or the optimizer that uses it, or run that part on the CPU",
        detail="`audit(model, x, y).ops` lists the layer and the line of each such op.",
        id="avoid-kernel",
    )


# XLA.

NO_JIT = Suggestion(
    "turn XLA off, in compile() and in every tf.function",
    "model.compile(optimizer=optimizer, loss=loss, jit_compile=False)",
    detail="This stops only XLA that was asked for: grouped convolutions and some SavedModels compile regardless.",
    id="no-jit",
)
REWRITE_WITHOUT_XLA = replace(enable_rewrites(()), title="run whatever asks for XLA without it, as the program runs")
OPTIMIZER_WITHOUT_XLA = Suggestion(
    "stop the optimizer from compiling its update",
    "optimizer = tf.keras.optimizers.Adam(jit_compile=False)  # or your own class, with the same argument",
    detail="From TensorFlow 2.11 the optimizers of Keras 2 compile with XLA wherever they see a GPU.",
    id="optimizer-without-xla",
)
LEGACY_OPTIMIZER = Suggestion(
    "on Keras 2, use a legacy optimizer, which never compiles with XLA",
    "optimizer = tf.keras.optimizers.legacy.Adam()  # or the legacy counterpart of your optimizer",
    detail="In Keras 2.13 and 2.14, a .keras file that is saved with it loads only with compile=False: save as .h5. "
    "Keras 3 has no legacy optimizers, and needs none for this.",
    id="legacy-optimizer",
)
UNGROUPED_CONVOLUTION = Suggestion(
    "replace the grouped convolution, which Keras always compiles with XLA",
    "parts = keras.layers.Lambda(lambda x: tf.split(x, groups, axis=-1))(x)\n"
    "x = keras.layers.Concatenate()([keras.layers.Conv2D(filters // groups, size)(part) for part in parts])",
    detail="Where groups equals the input's channels, as in ConvNeXt, use DepthwiseConv2D. Copy the weights over.",
    id="ungrouped-convolution",
)

# Variables and devices.

ONE_DEVICE = Suggestion(
    "create the model, its optimizer and their variables under the same device as the code that uses them",
    detail="A variable stays where it was created; a later tf.device scope does not move it.",
    id="one-device",
)
MODEL_OUT_OF_PIPELINE = Suggestion(
    "call the model in the training step, not in Dataset.map(), which runs on the CPU",
    detail="Or create that model under tf.device('CPU'), so that its weights are where the pipeline runs.",
    id="model-out-of-pipeline",
)
SOFT_PLACEMENT = Suggestion(
    "let TensorFlow run such ops on the CPU, or remove the tf.device scope around them",
    "tf.config.set_soft_device_placement(True)\n"
    "# with a Session: tf.compat.v1.Session(config=tf.compat.v1.ConfigProto(allow_soft_placement=True))",
    id="soft-placement",
)
TABLE_ON_CPU = Suggestion(
    "create the embedding table on the CPU, where its update can follow it",
    'with tf.device("CPU"):\n    embedding.build((None,))  # before the first call; the constructor creates no weights',
    detail="The lookup and the update then run on the CPU. Repeat it after loading or cloning the model.",
    id="table-on-cpu",
)
VARIABLES_ON_CPU = Suggestion(
    "create the variables that these ops use on the CPU",
    "import tensorflow as tf\n\n\ndef cpu_variable(value, **options):\n"
    '    with tf.device("CPU"):\n        return tf.Variable(value, **options)',
    id="variables-on-cpu",
)
RESOURCE_VARIABLES = Suggestion(
    "use resource variables in place of TensorFlow 1's reference variables",
    "tf.compat.v1.enable_resource_variables()  # before the graph is built",
    id="resource-variables",
)


def non_legacy_optimizer(name: str) -> Suggestion:
    """`name` is that of a class in `keras.optimizers`."""
    return Suggestion(
        "pass an optimizer object of Keras 2.11 or later: not a legacy one, a string, or transformers' AdamWeightDecay",
        f"model.compile(optimizer=tf.keras.optimizers.{name}(learning_rate), loss=loss)",
        detail="These tie only the variable's own ops to its device. With an embedding, momentum is applied "
        "differently. On a Mac they need TensorFlow 2.12 or later.",
        id="non-legacy-optimizer",
    )


# Precision.

FLOAT32 = Suggestion(
    "compute in float32, by casting the inputs and leaving the layers' dtype at its default", id="float32"
)
FLOAT32_FUNCTION = Suggestion(
    "use float32 for the function's arguments, constants and variables",
    "import tensorflow as tf\n\n\ndef narrowed(x):\n    return tf.cast(x, tf.float32)",
    id="float32-function",
)
FULL_PRECISION = Suggestion(
    "train in float32, which needs no loss scaling",
    'import tensorflow as tf\ntf.keras.mixed_precision.set_global_policy("float32")  # before the model is built',
    detail="Loss scaling tests every gradient with IsFinite. Which is faster, `placement-audit compare` shows.",
    id="full-precision",
)

# Grappler.


def turn_off_pass(op: str, option: str) -> Suggestion:
    """For an op that the Grappler pass with this option brings in after placement."""
    return Suggestion(
        f"turn off the pass that brings in {op}, before the first step",
        f'import tensorflow as tf\ntf.config.optimizer.set_experimental_options({{"{option}": False}})',
        detail="It holds for the whole process, and other steps may get slower.",
        id="turn-off-pass",
    )


# Layers.

UNFUSED_RNN = Suggestion(
    "use the plain loop in place of the fused kernel",
    "keras.layers.RNN(keras.layers.LSTMCell(units))  # or GRUCell; on Keras 3, LSTM(units, use_cudnn=False)",
    detail="The loop needs no special kernel, but is slower.",
    id="unfused-rnn",
)
FUSED_RNN = Suggestion(
    "if this is an LSTM or a GRU, let it use its fused kernel: default activations, no recurrent_dropout",
    effect="changes-training",
    id="fused-rnn",
)
PAD_ON_THE_RIGHT = Suggestion(
    "pad sequences on the right, and leave out empty ones",
    "import tensorflow as tf\n\n\ndef padded(sequences, length):\n"
    '    return tf.keras.utils.pad_sequences(sequences, length, padding="post")',
    detail="The fused kernel takes only such masks, and `pad_sequences` pads on the left by default.",
    id="pad-on-the-right",
)
AUGMENT_IN_PIPELINE = Suggestion(
    "move the augmentation into the input pipeline, where the CPU works ahead of the GPU",
    "dataset = dataset.map(lambda x, y: (augment(x, training=True), y)).prefetch(tf.data.AUTOTUNE)",
    id="augment-in-pipeline",
)


_OPTIMIZERS = {  # by a part of the name of the op or of its scope
    "AdamWeightDecay": "AdamW",
    "Adagrad": "Adagrad",
    "Adadelta": "Adadelta",
    "AdaMax": "Adamax",
    "Adamax": "Adamax",
    "Ftrl": "Ftrl",
    "RMSProp": "RMSprop",
    "RMSprop": "RMSprop",
    "Momentum": "SGD",
    "SGD": "SGD",
    "Nadam": "Nadam",
}
_REFERENCE_OPS = {"Variable", "VariableV2", "Assign", "AssignAdd", "AssignSub"}
_BY_FALLBACK = {"ImageProjectiveTransformV3": AUGMENT_IN_PIPELINE, "TensorListGetItem": FUSED_RNN}


def for_fallback(op_types: Collection[str]) -> tuple[Suggestion, ...]:
    """Advice on ops that ran on the CPU."""
    return (*(suggestion for op, suggestion in _BY_FALLBACK.items() if op in op_types), AUDIT)


def for_conflict(
    culprits: Collection[str], op_types: Collection[str], node_names: str, pinned: bool | None
) -> Iterator[Suggestion]:
    """Advice on a colocation conflict. `op_types` and `node_names` are those of the whole group."""
    reference_variables = not _REFERENCE_OPS.isdisjoint(op_types)
    sparse = any("SparseApply" in op or op in ("Unique", "UnsortedSegmentSum") for op in op_types)
    if pinned is False or (pinned is None and reference_variables and not sparse):
        yield SOFT_PLACEMENT
    if not _REFERENCE_OPS.isdisjoint(culprits):
        yield RESOURCE_VARIABLES
    if not reference_variables and (sparse or any("Apply" in op for op in culprits)):
        clues = " ".join([node_names, *culprits])
        yield non_legacy_optimizer(next((name for clue, name in _OPTIMIZERS.items() if clue in clues), "Adam"))
    yield TABLE_ON_CPU if sparse and not reference_variables else VARIABLES_ON_CPU
