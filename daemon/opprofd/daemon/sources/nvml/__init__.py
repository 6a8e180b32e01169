"""GPU figures from NVML: one shared thread reads the devices, and each process's source takes its part."""

from opprofd.daemon.sources.nvml.source import NvmlSource, check, gpu_processes, require_gpu_processes

__all__ = ["NvmlSource", "check", "gpu_processes", "require_gpu_processes"]
