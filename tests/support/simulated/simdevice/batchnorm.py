"""SyncBatchNorm's operators, for which the CPU has no kernels."""


def _others(x):
    return [dim for dim in range(x.dim()) if dim != 1]


def _by_channel(values, x):
    return values.view(1, -1, *[1] * (x.dim() - 2))


def _stats(_, x, eps):
    return x.mean(_others(x)), (x.var(_others(x), correction=0) + eps).rsqrt()


def _gather_stats(_, x, means, inverse_deviations, running_mean, running_var, momentum, eps, counts):
    total, shares = counts.sum(), (counts / counts.sum())[:, None]
    mean = (means * shares).sum(0)
    variance = ((inverse_deviations**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(_, x, weight, bias, mean, inverse_deviation, eps):
    y = (x - _by_channel(mean, x)) * _by_channel(inverse_deviation, x)
    return y if weight is None else y * _by_channel(weight, x) + _by_channel(bias, x)


def _backward_sums(_, dy, x, mean, inverse_deviation, *wanted):
    plain, centred = dy.sum(_others(x)), (dy * (x - _by_channel(mean, x))).sum(_others(x))
    return plain, centred, centred * inverse_deviation, plain.clone()


def _backward(_, dy, x, mean, inverse_deviation, weight, plain, centred, counts):
    slope = _by_channel(inverse_deviation**2 * centred / counts.sum(), x)
    dx = dy - _by_channel(plain / counts.sum(), x) - (x - _by_channel(mean, x)) * slope
    return dx * _by_channel(inverse_deviation if weight is None else inverse_deviation * weight, x)


KERNELS = {
    "aten::batch_norm_stats": _stats,
    "aten::batch_norm_gather_stats_with_counts": _gather_stats,
    "aten::batch_norm_elemt": _normalize,
    "aten::batch_norm_backward_reduce": _backward_sums,
    "aten::batch_norm_backward_elemt": _backward,
}
