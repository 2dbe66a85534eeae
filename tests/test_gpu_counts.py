"""What a step of a full-size model puts on the mock GPU. A count that grows past its limit here is a slower step.

Each limit is today's count, rounded up. docs/performance.md has the counts, and `./dev counts` prints them.
"""

import pytest
from axes import OPTIMIZERS
from on_mock import needs_mock

from bench.counted import Job, total

pytestmark = needs_mock
GB, TERA = 1e9, 1e12
# FLUX.1 has 19 times as many blocks of each kind. Quantising all of them would take minutes.
SHALLOW, DEPTH = (1, 2), 19


@pytest.fixture(scope="module")
def flux1(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("flux1"), "flux1")


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("sdxl"), "sdxl")


@pytest.fixture(scope="module")
def shallow_sdxl(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("shallow"), "sdxl", (1, 1))


def assert_within(counts, limits):
    """A count of nothing would mean that the mock has stopped seeing it."""
    assert {key: counts[key] for key, limit in limits.items() if not 0.9 * limit <= counts[key] <= limit} == {}


def test_flux1(flux1):
    counts = flux1.gesso()
    moved = {"bytes in adapters": 38.5 * GB, "bytes in joins": 9.3 * GB, "bytes in rows": 86 * GB}
    assert_within(counts, {"launches": 2660, "waits": 1} | moved)
    assert total(counts, "flops") <= 173.5 * TERA

    selective = flux1.gesso({"memory.recompute": "selective"})
    assert 34 * TERA <= total(selective, "flops") - total(counts, "flops") <= 35 * TERA
    assert selective["flops in attention forward"] == counts["flops in attention forward"] > 0
    assert_within(selective, {"launches": 3270})


def test_selective_blocks_keep_190_tensors_of_the_tokens_in_flux1(flux1):
    """Of those, the 57 inputs are all that full checkpointing keeps."""

    def activations(recompute):
        plan = flux1.plan({"memory.recompute": recompute, "compile.name": "fused"})
        return plan["phases"]["update"]["device"]["activations"]

    assert activations("selective") - activations("all") == pytest.approx((190 - 57) * 4608 * 3072 * 2, rel=0.03)


def test_sdxl(sdxl):
    counts = sdxl.gesso()
    assert_within(counts, {"launches": 4260, "waits": 1, "bytes in adapters": 11.3 * GB, "bytes in rows": 17.5 * GB})
    assert counts["bytes in joins"] <= 2 * GB  # a convolution with its channels first would add to it


@pytest.mark.parametrize("family", ["sdxl", "flux1"])
def test_graphs_cost_few_more_activations(request, family):
    def planned(strategy):
        phase = request.getfixturevalue(family).plan({"compile.name": strategy})["phases"]["update"]["device"]
        return phase["activations"] + phase["overhead"]

    assert planned("fused") < planned("cuda-graph") <= 1.1 * planned("fused")


EMA, CLAMP = {"train.ema.decay": 0.9}, {"train.max_grad_value": 1}


@pytest.mark.covering(optimizer=set(OPTIMIZERS) - {"came", "muon"})  # which stack their tensors as Adafactor does
@pytest.mark.covering(optimizer=["schedule_free"])
@pytest.mark.parametrize(
    ("optimizer", "more", "most"),
    [
        ("adamw8bit", EMA | CLAMP, 8),
        ("lion", EMA, 8),
        ("sgd", EMA, 8),
        ("prodigy", EMA | CLAMP, 11),
        ("schedule_free", {}, 9),
        ("schedule_free", EMA | CLAMP, 11),
        ("adafactor", EMA, 350),
        ("came", EMA, 520),
        ("muon", EMA, 270),
        ("prodigy_schedule_free", EMA, 480),
    ],
)
def test_the_optimizer_takes_a_few_launches_and_no_wait_of_its_own(shallow_sdxl, optimizer, more, most):
    """All that a step launches outside its graph."""
    counts = shallow_sdxl.gesso({"optimizer.name": optimizer} | more)
    assert 0 < counts["launches"] - counts["replayed launches"] <= most
    assert counts["waits"] == (2 if optimizer == "prodigy_schedule_free" else 1)  # which reads its next d


def test_transfers_run_beside_the_compute_stream(flux1):
    offloaded = {"memory.recompute": "all", "memory.offload_inputs": True, "memory.host_budget": "64GiB"}
    counts = flux1.gesso(offloaded | {"memory.stream": "all", "memory.pin": True})
    inputs = 2 * 57 * 4608 * 3072 * 2
    # The blocks have 23.7 GB. Backward leaves out the 6.5 of their modulations, and the blocks at both ends stay.
    assert 38 * GB < counts["bus bytes on side streams"] - inputs <= 39.5 * GB
    assert counts["bus bytes on the default stream"] < 0.01 * GB  # the batch
    assert counts["waits"] == 1


def test_an_offloaded_optimizer_uses_the_bus_both_ways_at_once(shallow_sdxl):
    """Only the step's own uploads are on the compute stream, which has nothing else to do."""
    settings = {"memory.offload_optimizer": True, "train.ema.decay": 0.9, "train.batch_size": 2, "memory.pass_size": 1}
    settings |= {"adapter.rank": 128, "data.0.repeats": 2}
    counts = shallow_sdxl.gesso(settings)
    tensors = shallow_sdxl.plan(settings)["phases"]["update"]["host"]["gradients"]
    gradients, state = 3, 3  # out, back and out again; two moments and the EMA
    assert counts["bus bytes on side streams"] == (gradients + state) * tensors
    assert counts["bus bytes on the default stream"] == pytest.approx((1 + state) * tensors, rel=0.01)


def test_what_quantised_weights_move(tmp_path):
    job = Job(tmp_path, "flux1", SHALLOW)
    products = job.gesso({"compile.matmul": "int8", "memory.recompute": "all"})
    assert_within(products, {"bytes in 8-bit": 51.5 * GB / DEPTH})
    assert products["bytes in widening"] == 0
    # Forward rotates as it quantises, so only backward has a product with the Hadamard matrix.
    rotated = job.gesso({"compile.matmul": "int8-rotated", "memory.recompute": "all"})
    assert_within({"more": total(rotated, "bytes") - total(products, "bytes")}, {"more": 22 * GB / DEPTH})
    for storage, most in {"int8": 3, "nf4": 2.6}.items():
        counts = job.gesso({"memory.quantize": storage})
        assert 2.5 < counts["bytes in widening"] / counts["widened weights"] <= most
