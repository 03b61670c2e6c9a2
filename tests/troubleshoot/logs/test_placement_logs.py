import pytest

from placement_audit import diagnose
from placement_audit.troubleshoot.logs.placement_log import is_placement_line
from placement_audit.troubleshoot.logs.reader import LogReader
from tests.troubleshoot.logs import texts
from tests.troubleshoot.logs.texts import CPU, GPU, executed, placed, step

PIPELINE = placed("args_0 _Arg CPU", "resize/ResizeBicubic ResizeBicubic CPU", "identity_RetVal _Retval CPU")
BOOKKEEPING = {
    "the optimizer's counter": ["adam/Add_2 AddV2 CPU", "Add_2 AddV2 CPU"],
    "a seed": [
        "net/dropout/mul Mul CPU",
        "net/dropout/FloorMod FloorMod CPU",
        "net/dropout/stateless_dropout/stateless_random_uniform/Key StatelessRandomGetKeyCounter CPU",
    ],
    "metrics": ["ArgMax ArgMax CPU", "BitwiseAnd BitwiseAnd CPU", "UnsortedSegmentSum UnsortedSegmentSum CPU"],
    "a schedule": ["CosineDecay/cond/else/_1/CosineDecay/cond/CosineDecay/Cos Cos CPU"],
    "a mask": ["net/gru/All All CPU", "net/gru/Sum Sum CPU"],
    "text": ["net/words/Split StringSplitV2 CPU", "net/words/RaggedToTensor/Dense RaggedTensorToTensor CPU"],
    "the input": ["IteratorGetNext IteratorGetNext CPU"],
}


@pytest.mark.parametrize("kind", BOOKKEEPING)
def test_bookkeeping_on_the_cpu_is_no_alarm(kind):
    report = diagnose(PIPELINE + step(*BOOKKEEPING[kind]))
    assert (report.verdict, [finding.code for finding in report.findings]) == ("clean", ["host-work"])


def test_counting_words_is_set_up_only_where_a_vocabulary_is_built():
    counts, stores = executed("UniqueWithCounts", CPU), executed("LookupTableInsertV2", CPU)
    nodes = "Cumsum Cumsum CPU", "Unique UniqueWithCounts CPU", "Insert LookupTableInsertV2 CPU"
    traced = placed("iterator _Arg CPU", *nodes) + executed("__inference_adapt_step_3")
    assert diagnose(counts + stores + step()).verdict == diagnose(traced + step()).verdict == "clean"
    assert diagnose(counts + step()).verdict == "falls-back"


@pytest.mark.parametrize(
    ("nodes", "op_types"),
    [
        (["net/act/Elu Elu CPU", "gradient_tape/net/act/EluGrad EluGrad CPU"], ("Elu", "EluGrad")),
        (["net/act/MatMul MatMul CPU"], ("MatMul",)),
        (["net/act/mul Mul CPU", "gradient_tape/net/act/mul/Mul Mul CPU"], ("Mul",)),
        (["net/act/while/body/_1/net/act/while/Read TensorListGetItem CPU"], ("TensorListGetItem",)),
        (["gradient_tape/net/act/unstack Unpack CPU"], ("Unpack",)),
        (["net/act/Custom MyCustomOp CPU"], ("MyCustomOp",)),
    ],
)
def test_computation_on_the_cpu_is_a_fallback(nodes, op_types):
    (fallback,) = diagnose(step(*nodes)).fallbacks
    assert (fallback.op_types, fallback.layers) == (op_types, ("act",))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (step("net/shift/Tile Tile CPU"), "cannot tell whether Tile"),
        (step("CudnnRNNV3 CudnnRNNV3", "cond/else/_1/Read TensorListGetItem CPU"), "never taken"),
        (executed("__inference_train_function_9"), "does not show the ops inside"),
        (placed("x _Arg", "net/a/MatMul MatMul", "net/a/Relu Relu"), "cut off"),
        (step().partition("\n")[2], "cut off"),
        (executed("VarHandleOp") + executed("Mul"), "only set-up"),
        (step() + "net/a/Elu: (Elu): /job:local", "could not be read"),
    ],
)
def test_what_cannot_be_told_is_unknown(text, reason):
    report = diagnose(text)
    assert report.verdict == "unknown"
    assert reason in report.unchecked[0]


def test_a_kernel_that_works_in_host_memory_on_a_mac():
    assert diagnose(texts.STARTUP + step("net/backward/ReverseV2 ReverseV2")).verdict == "unknown"
    log = step("gradient_tape/net/backward/ReverseV2 ReverseV2")
    assert [finding.op_types for finding in diagnose(texts.STARTUP + log).fallbacks] == [("ReverseV2",)]
    assert diagnose(f"compute capability: 8.6\n{log}").verdict == "clean"


def test_an_error_that_soft_placement_passed_over_is_none():
    ignored = (
        f"{texts.PREFIX}colocation_graph.cc:1] Ignoring request to colocate node 'a' with nodes in group 'b' "
        "because soft placement is on and an attempt at doing so resulted in the following error: Cannot colocate "
        "nodes {{colocation_node a}} and {{colocation_node b}} because no device type supports both of those nodes"
    )
    assert diagnose(ignored + texts.debug_info() * 2 + step()).verdict == "clean"


def test_eager_ops():
    setup = executed("Qr", CPU) + executed("MapDataset", CPU) + executed("MatMul") * 3
    assert diagnose(setup).verdict == "clean"
    report = diagnose(setup + executed("_MklEinsum", CPU) * 2)
    assert [finding.op_types for finding in report.fallbacks] == [("Einsum",)]
    assert {op.name: op.repeats for op in report.op_records} == {"Qr": 1, "MapDataset": 1, "MatMul": 3, "Einsum": 2}


def test_all_on_the_cpu_is_no_gpu_unless_one_was_announced():
    log = step().replace(GPU, CPU)
    assert [finding.code for finding in diagnose(log).findings] == ["no-gpu"]
    assert diagnose(texts.STARTUP + log).verdict == "falls-back"


@pytest.mark.parametrize(
    "line",
    [
        f"a/Elu: (Elu): {CPU}",
        f"I0000 00:00:1700000000.123456    9984 placer.cc:169] a/Elu: (Elu): {CPU}",
        f"2018-01-01 00:00:00.1: I tensorflow/core/common_runtime/placer.cc:886] a/Elu: (Elu){CPU}",
        "I tensorflow/core/common_runtime/simple_placer.cc:289] a/Elu: /job:localhost/replica:0/task:0/cpu:0",
    ],
)
def test_each_generation_of_line(line):
    assert is_placement_line(line)
    assert [(op.name, op.op, op.device) for op in diagnose(line).op_records] == [("a/Elu", "Elu", "CPU")]


def test_errors_and_a_scripts_own_output_are_no_placement_lines():
    assert not any(
        map(is_placement_line, [*texts.CONFLICT.splitlines(), *texts.STARTUP.splitlines(), f"Device: {GPU}"])
    )


def test_both_copies_of_the_log_count_once():
    log = step("net/act/Elu Elu CPU")
    both = "".join(f"{line}\n{line.partition('] ')[2]}\n" for line in log.splitlines())
    assert diagnose(both) == diagnose(log)


def test_the_reader_keeps_each_function_apart_however_it_is_fed():
    log = placed("x _Arg", "Cast Cast", "y _Retval") + executed("Cast") + PIPELINE + step() + PIPELINE
    reader = LogReader()
    for character in log + executed("__inference_one_step_on_data_12"):
        reader.feed(character)
    assert reader.report().verdict == "clean"
    assert [placement.function for placement in reader.placements] == ["Cast", None, "__inference_one_step_on_data_12"]
    assert reader.placements[2].nodes["net/dense/MatMul"].device == "GPU"
    assert reader.executions["__inference_one_step_on_data_12"] == 2


@pytest.mark.parametrize(
    ("start", "activation", "verdict"),
    [(texts.STARTUP, "Relu", "wrong-numbers"), (texts.STARTUP, "Tanh", "clean"), ("NVIDIA T4\n", "Relu", "clean")],
    ids=["ReLU", "tanh", "CUDA"],
)
def test_a_dense_layer_on_metal_may_have_lost_its_relu(start, activation, verdict):
    report = diagnose(start + texts.step("net/dense/BiasAdd BiasAdd", f"net/dense/{activation} {activation}"))
    assert report.verdict == verdict
    assert [finding.layers for finding in report.wrong_numbers] == [("dense",)] * (verdict != "clean")


DENSE = "net/dense/BiasAdd/ReadVariableOp ReadVariableOp", "net/dense/BiasAdd BiasAdd"


@pytest.mark.parametrize(
    ("between", "verdict"), [((), "wrong-numbers"), (("net/norm/add_1 AddV2",), "clean")], ids=["next", "later"]
)
def test_a_relu_that_is_a_layer_of_its_own_is_lost_too(between, verdict):
    assert diagnose(texts.STARTUP + step(*DENSE, *between, "net/re_lu/Relu Relu")).verdict == verdict


@pytest.mark.parametrize(
    ("start", "verdict"), [("/Users/me/train.py\n", "wrong-numbers"), ("", "unknown"), ("/home/me/train.py\n", "clean")]
)
def test_a_relu_in_a_log_that_does_not_name_its_gpu(start, verdict):
    assert diagnose(start + step(*DENSE, "net/dense/Relu Relu")).verdict == verdict


def test_a_masked_recurrent_layer_on_metal_is_not_clean():
    kernel, lengths = "net/gru/CudnnRNNV3 CudnnRNNV3", "net/gru/Sum Sum CPU"
    report = diagnose(texts.STARTUP + step(lengths, kernel))
    assert (report.verdict, "ignores the mask" in report.unchecked[0]) == ("unknown", True)
    backward = "gradient_tape/net/gru/Backprop CudnnRNNBackpropV3", "gradient_tape/net/gru/Sum Sum"
    assert diagnose(texts.STARTUP + step(kernel, "Sum Sum", *backward)).verdict == "clean"
    assert diagnose("NVIDIA T4\n" + step(lengths, kernel)).verdict == "clean"
