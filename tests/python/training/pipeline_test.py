"""torch's pipeline schedules."""

import pytest
import torch
from groups import in_group
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import mse_loss


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it receives an int64 into a float32")
@pytest.mark.parametrize("kind", [ScheduleGPipe, Schedule1F1B])
@in_group(2)
def test_each_stage_gets_the_gradients_of_the_whole_model(rank, kind):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    inputs, targets = torch.randn(2, 12, 8)
    expected = torch.autograd.grad(mse_loss(model(inputs), targets), model[rank].weight)[0]
    schedule = kind(PipelineStage(model[rank], rank, 2, torch.device("cpu")), 4, mse_loss)
    schedule.step(inputs) if rank == 0 else schedule.step(target=targets)
    torch.testing.assert_close(model[rank].weight.grad, expected)
