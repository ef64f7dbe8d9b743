"""CompressionState.save and load."""

import warnings

import pytest
import torch
import torch.distributed as dist
from groups import run_group
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xfer.torch


def ddp_state(width=200):
    return xfer.torch.compress_gradients(DistributedDataParallel(torch.nn.Linear(width, 3)))


def fsdp_state():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return xfer.torch.compress_fsdp(
        fully_shard(torch.nn.Linear(200, 3), mesh=mesh), error_feedback=True
    )


def save(folder, size, make=ddp_state):
    def body(rank):
        state = make()
        for residual in state.residuals.values():
            residual.fill_(6 * (rank + 1))
        state.save(folder)

    run_group(size, body)


def load(folder, size, make=ddp_state):
    """Returns the value of each rank's residuals, and rank 0's warnings."""

    def body(_):
        state = make()
        for residual in state.residuals.values():
            residual.fill_(-1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", RuntimeWarning)
            state.load(folder)
        said = "".join(str(each.message) for each in caught if each.category is RuntimeWarning)
        return torch.cat([*state.residuals.values()]).unique().item(), said

    results = run_group(size, body)
    return [value for value, _ in results], results[0][1]


def test_the_mean_of_ddps_residuals_survives_any_number_of_ranks(tmp_path):
    save(tmp_path, 3)
    assert load(tmp_path, 3) == ([6, 12, 18], "")
    assert load(tmp_path, 2) == ([12, 12], "")
    assert load(tmp_path, 4) == ([12] * 4, "")
    save(tmp_path, 2)  # The third rank's file stays behind.
    assert load(tmp_path, 3) == ([9, 9, 9], "")


def test_missing_files_count_as_zero_with_a_warning(tmp_path):
    values, said = load(tmp_path, 2)
    assert values == [0, 0]
    assert "usable residuals of no rank" in said
    save(tmp_path, 3)
    (tmp_path / "xfer_compression_1.pt").unlink()
    for size, expected in [(3, [6, 0, 18]), (2, [8, 8])]:
        values, said = load(tmp_path, size)
        assert values == expected
        assert "2 of its 3 ranks" in said


def test_error_feedback_can_be_turned_off_and_on_between_runs(tmp_path):
    def without():
        model = DistributedDataParallel(torch.nn.Linear(200, 3))
        return xfer.torch.compress_gradients(model, error_feedback=False)

    save(tmp_path, 2)
    assert run_group(2, lambda _: without().load(tmp_path)) == [None, None]
    save(tmp_path, 2, without)
    values, said = load(tmp_path, 2)
    assert values == [0, 0]
    assert "0 of its 2 ranks" in said


def test_fsdps_residuals_load_on_their_own_number_of_ranks(tmp_path):
    save(tmp_path, 2, fsdp_state)
    assert load(tmp_path, 2, fsdp_state) == ([6, 12], "")
    values, said = load(tmp_path, 3, fsdp_state)
    assert values == [0, 0, 0]
    assert "0 of its 2 ranks" in said


@pytest.mark.parametrize("fault", ["cut short", "empty", "another model", "another kind"])
def test_a_wrong_file_is_an_error_on_all_ranks_and_changes_nothing(tmp_path, fault):
    save(tmp_path, 2, lambda: ddp_state(100 if fault == "another model" else 200))
    path = tmp_path / "xfer_compression_1.pt"
    if fault in ("cut short", "empty"):
        path.write_bytes(path.read_bytes()[: 500 * (fault == "cut short")])
    if fault == "another kind":
        torch.save([1, 2], path)
    text = "has 300 elements" if fault == "another model" else "_1.pt cannot be read"

    def body(_):
        state = ddp_state()
        state.residuals["bias"].fill_(5)
        with pytest.raises(xfer.ArgumentError, match=text):
            state.load(tmp_path)
        assert state.residuals["bias"].unique().item() == 5

    run_group(2, body)
