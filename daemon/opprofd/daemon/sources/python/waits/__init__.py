"""What a sleeping thread waits for, from the kernel's account of its system call."""

from opprofd.daemon.sources.python.waits.sampler import WaitSampler, share_of_rate

__all__ = ["WaitSampler", "share_of_rate"]
