import torch

from torchid.cuda_graphs import CudaGraphStep
from torchid.sampling import make_generator


def test_replayed_steps_equal_plain_ones(device):
    def walk(launch):
        generator, position = make_generator(0, device), torch.zeros(5, device=device)
        step = launch(lambda: position.add_(torch.rand(5, generator=generator, device=device)), generator)
        for _ in range(10):
            step()
        return position

    replayed = walk(lambda step, generator: CudaGraphStep(step, device, generator))
    assert torch.equal(replayed, walk(lambda step, generator: step))
