"""All that names a kind of accelerator. The rest of nbddp knows "the CPU" and "a device"."""
