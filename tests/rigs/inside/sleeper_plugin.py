"""A vLLM plugin that makes the CPU platform keep its flags as an L40S would, and use the sleeping worker."""

from vllm.engine.arg_utils import EngineArgs
from vllm.platforms.cpu import CpuPlatform
from vllm.usage.usage_lib import UsageContext


def register():
    CpuPlatform.check_and_update_config = staticmethod(_choose_worker)
    EngineArgs.get_batch_defaults = staticmethod(_l40s_batch_defaults)


def _choose_worker(vllm_config):
    """Replaces a hook that demands Triton and overrides scheduler flags."""
    vllm_config.parallel_config.worker_cls = "sleeper_worker.SleepingWorker"


def _l40s_batch_defaults(world_size):
    return {UsageContext.OPENAI_API_SERVER: 2048}, {UsageContext.OPENAI_API_SERVER: 256}
