"""One real call of each optional package, in a child process."""

from warmtalk.errors import UnavailableError
from warmtalk.system.process import Parent


def trial_call(_: Parent, name: str) -> None:
    {"flash-attn": _call_flash_attn, "tensorrt": _call_tensorrt}[name]()


def _call_flash_attn() -> None:
    import torch
    from flash_attn import flash_attn_func

    q, k, v = torch.randn(3, 1, 256, 4, 128, device="cuda", dtype=torch.bfloat16)
    expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2).float() for x in (q, k, v)))
    if not torch.allclose(flash_attn_func(q, k, v).transpose(1, 2).float(), expected, atol=0.02):
        raise UnavailableError("its attention differs from PyTorch's")


def _call_tensorrt() -> None:
    import tensorrt as trt
    import torch

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    output = network.add_activation(network.add_input("x", trt.float32, (64,)), trt.ActivationType.RELU).get_output(0)
    network.mark_output(output)
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise UnavailableError("it could not build a one-layer engine")
    runtime = trt.Runtime(logger)
    engine = runtime.deserialize_cuda_engine(plan)
    x, y = torch.randn(64, device="cuda"), torch.zeros(64, device="cuda")
    torch.cuda.synchronize()
    if not engine.create_execution_context().execute_v2([x.data_ptr(), y.data_ptr()]) or not y.equal(x.relu()):
        raise UnavailableError("its one-layer engine gave the wrong answer")
