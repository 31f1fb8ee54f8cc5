"""What only a real GPU can show. With one, every other `triton` test runs on it too."""

import pytest
import torch

from optim_hparams import optim
from tests.helpers import ON_ANY_SHAPE, make, random_params, set_grads, train

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

SHAPES = [(1000, 1001), (4096,), (5,), ()]


def on(devices):
    return [tensor.detach().to(device) for tensor, device in zip(random_params(SHAPES), devices)]


@pytest.mark.parametrize("key", ON_ANY_SHAPE)
def test_auto_takes_triton_and_agrees_with_the_cpu(key):
    gpu, cpu = on(["cuda"] * 4), on(["cpu"] * 4)
    optimizer = make(key, gpu, clip=1.0)
    train(optimizer, gpu, 7), train(make(key, cpu, clip=1.0), cpu, 7)
    assert optimizer.backends == {"triton": 4}
    torch.testing.assert_close(gpu, cpu, check_device=False)


def test_two_steps_in_a_row_do_not_wait_for_the_device():
    params = on(["cuda"] * 4)
    optimizer = optim.DecoupledAdamW(params, clip=1.0)
    train(optimizer, params, 2)
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    optimizer.step(), optimizer.step()
    assert not torch.cuda.current_stream().query()


def test_mixed_devices_share_one_norm_and_the_model_may_move():
    mixed, cpu = on(["cuda", "cpu", "cuda", "cpu"]), on(["cpu"] * 4)
    optimizer, reference = optim.AdamW(mixed, clip=1.0), optim.AdamW(cpu, clip=1.0)
    train(optimizer, mixed, 2), train(reference, cpu, 2)
    assert optimizer.backends == {"triton": 2, "cpu": 2}
    optimizer.zero_grad()
    for tensor in mixed:
        tensor.data = tensor.data.cuda()
    torch.testing.assert_close(train(optimizer, mixed, 2), train(reference, cpu, 2), check_device=False)


def test_the_launch_goes_to_the_current_stream():
    params, stream = on(["cuda"] * 4), torch.cuda.Stream()
    optimizer = optim.SGD(params, lr=1)
    train(optimizer, params, 1)
    before = params[0].clone()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        params[0].grad.fill_(1)
        optimizer.step()
    torch.cuda.synchronize()
    torch.testing.assert_close(params[0], before - 1)


def test_real_graph_capture_is_refused():
    params = on(["cuda"] * 4)
    set_grads(params, 0)
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optim.AdamW(params).step()
