"""For vLLM 0.24's --worker-extension-cls, which is only a way to have its worker import this.

Its CPU kernel chooses the experts itself, so the hook in its router never hears of them. This gives
the kernel's choice to that hook. All that follows the hook is vLLM's own.
"""

from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import cpu_fused_moe
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

_apply, _select = MoERunner._apply_quant_method, cpu_fused_moe.select_experts


def _apply_and_report(layer, *arguments, **options):
    def select(*arguments, **options):
        weights, experts = _select(*arguments, **options)
        if layer.router.capture_fn:
            layer.router.capture_fn(experts)
        return weights, experts

    cpu_fused_moe.select_experts = select
    return _apply(layer, *arguments, **options)


MoERunner._apply_quant_method = _apply_and_report
# In float32 the kernel would make a layer while it runs, which vLLM itself forbids.
cpu_fused_moe._CPU_MOE_ACT_FN[MoEActivation.SILU] = SiluAndMul.forward_native


class Extension:
    pass
