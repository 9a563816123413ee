"""The processes that torchrun has started, as the place where a job's ranks run."""
