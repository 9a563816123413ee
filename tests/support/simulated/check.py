"""A self-check of simdevice: python check.py [WORD...] runs the checks whose names have one of the words."""

import copy
import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path

import simdevice
import torch
import torch.distributed as dist
from torch import nn

raises = unittest.TestCase().assertRaisesRegex
HERE = str(Path(__file__).resolve().parent)
SIM0, SIM1 = torch.device("sim:0"), torch.device("sim:1")


def same(found, expected, exactly=True):
    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 1e-5}
    torch.testing.assert_close(found, expected, check_device=False, **tolerance)


def traffic(action):
    """Bytes to the host, and to the device."""
    simdevice.stats(reset=True)
    action()
    return simdevice.stats()[:2]


def fork(action, *args):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(50)
        action(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def join(*pids):
    codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    assert not any(codes), codes


def train(model, inputs, device, wrap=lambda model: model, **options):
    model = copy.deepcopy(model).to(device)
    net, opt = wrap(model), torch.optim.AdamW(model.parameters(), **options)
    for _ in range(3):
        opt.zero_grad()
        net(inputs.to(device)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
    assert all(each.device == each.grad.device == torch.device(device) for each in model.parameters())
    return model.state_dict()


def convnet():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(*layers), torch.randn(5, 2, 8, 8)


def check_autoload():
    code = """if True:
        import os, sys
        with_ops = []
        sys.setprofile(lambda frame, *_: frame.f_code.co_name in ("_run", "_relabel") and with_ops.append(frame))
        import torch
        sys.setprofile(None)
        assert "simdevice" in sys.modules and not torch.sim.is_initialized() and not with_ops
        assert len(os.listdir("/proc/self/task")) == 1
        assert torch.accelerator.device_count() == 3 and torch.ones(2, device="sim:2").sum().item() == 2
    """
    env = {**os.environ, "PYTHONPATH": HERE, "SIM_DEVICES": "3", "OPENBLAS_NUM_THREADS": "1"}  # NumPy's own threads
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, cwd=os.sep)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


def check_devices():
    accelerator = torch.accelerator
    assert accelerator.is_available() and accelerator.current_accelerator().type == "sim"
    assert accelerator.device_count() == 2 and torch.get_device_module() is torch.sim
    assert dist.get_default_backend_for_device("sim") == "gloo"
    torch.manual_seed(0)
    train(*convnet(), "cpu")
    assert not torch.sim.is_initialized()
    assert torch.ones(1).to("sim").device == SIM0 and torch.ones(1).to("sim:1").device == SIM1
    accelerator.set_device_index(1)
    made = [torch.ones(1).to("sim"), torch.ones(1, device="sim"), torch.tensor([1], device="sim"), torch.ones(1).sim()]
    with torch.device("sim"):
        made += [torch.tensor([1]), torch.arange(3), nn.Linear(1, 1).weight]
    assert accelerator.current_device_index() == 1 and {each.device for each in made} == {SIM1}
    with torch.sim.device(0):
        assert nn.Linear(1, 1).to("sim").weight.device == SIM0
    assert torch.sim.current_device() == 1
    accelerator.synchronize()
    accelerator.empty_cache()
    with raises(RuntimeError, "invalid device ordinal"):
        torch.ones(1).to("sim:2")


def check_placement():
    x, host = torch.ones(3, device="sim"), torch.ones(3)
    for mistake in (
        lambda: x + host,
        lambda: x + x.to(SIM1),
        lambda: torch.cat([x, host]),
        lambda: torch.tensor(1.0).add_(x[0]),
        lambda: host[x.long()],
        lambda: nn.Linear(3, 1)(x),
        lambda: nn.Conv1d(1, 1, 1)(x[None]),
        lambda: torch._foreach_add_([x], [host]),
    ):
        with raises(RuntimeError, "same device"):
            mistake()
    with raises(TypeError, "can't convert sim:0 device type tensor to numpy"):
        x.numpy()
    with raises(RuntimeError, "generator"):
        x.normal_(generator=torch.Generator())
    found = [x * torch.tensor(2.0), x[host.long()], 5 % (x + 2), 2**x, x.long() & 1]
    same(found, [host * 2, host, host * 2, host * 2, host.long()])
    assert repr(x) == "tensor([1., 1., 1.], device='sim:0')"


def check_random():
    torch.manual_seed(1)
    on_cpu, state = torch.get_rng_state(), torch.sim.get_rng_state()
    first = torch.randn(4, device="sim")
    assert not torch.equal(first, torch.randn(4, device="sim")) and torch.equal(on_cpu, torch.get_rng_state())
    same(torch.randn(4, device=SIM1), first)
    torch.sim.set_rng_state(state)
    with torch.random.fork_rng(devices=[0], device_type="sim"):
        nn.functional.dropout(first)
    same(torch.randn(4, device="sim"), first)


def check_training():
    text = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2)), torch.randint(9, (4, 5))
    for model, inputs in (convnet(), text):
        for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
            same(train(model, inputs, SIM1, **options), train(model, inputs, "cpu", **options))
    layer, inputs = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), torch.randn(2, 5, 8)
    same(train(layer, inputs, SIM0, eps=1e-3), train(layer, inputs, "cpu", eps=1e-3), exactly=False)
    with torch.inference_mode():
        same(copy.deepcopy(layer).to(SIM0).eval()(inputs.to(SIM0)), layer.eval()(inputs), exactly=False)


def check_moving_a_model():
    def step(device):
        opt.zero_grad()
        model(inputs.to(device)).square().mean().backward()
        opt.step()

    model, inputs = convnet()
    expected, parameters, opt = [], list(model.parameters()), torch.optim.SGD(model.parameters(), 0.1)
    start = copy.deepcopy(model.state_dict())
    for route in (["cpu"] * 4, ["cpu", SIM0, SIM1, "cpu"]):
        model.load_state_dict(start)
        for device in route:
            model.to(device)
            assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
            assert all(each.device == each.grad.device == torch.device(device) for each in parameters if expected)
            step(device)
        expected = expected or [copy.deepcopy(model.state_dict())]
    same(model.state_dict(), expected[0])
    with torch.inference_mode():
        assert next(model.to(SIM0).cpu().parameters()) is parameters[0]
    assert simdevice.stats().held == 0 and model.to(SIM0).to("meta")[0].weight.is_meta


def check_mixed_precision():
    model, inputs = (each.to(SIM1) for each in convnet())
    opt, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("sim", init_scale=8)
    for dtype, factor in [(torch.float16, 1), (torch.bfloat16, 1), (torch.float16, torch.inf)]:
        before = model[0].weight.clone()
        opt.zero_grad()
        with torch.autocast("sim", dtype):
            loss = nn.functional.mse_loss(output := model(inputs), torch.ones(5, 3, device=SIM1))
        scaler.scale(loss * factor).backward()
        scaler.step(opt)
        scaler.update()
        assert (output.dtype, loss.dtype, model[0].weight.grad.dtype) == (dtype, torch.float32, torch.float32)
        assert torch.equal(model[0].weight, before) == (factor != 1)
    assert scaler.state_dict()["scale"] == 4 and model(inputs).dtype is torch.float32


def check_stalls_and_asserts():
    x, slot, event = torch.ones(1, device="sim"), torch.zeros(1).pin_memory(), torch.sim.Event()
    simdevice.stall()
    simdevice.stats(reset=True)
    slot.copy_(x, non_blocking=True), event.record()
    assert (slot.item(), event.query(), simdevice.stats().unpinned) == (0, False, 0)
    simdevice.resume()
    assert (slot.item(), event.query()) == (1, True)
    for action in (lambda: nn.functional.embedding(x.long(), x[None]), lambda: x + 1):
        with raises(RuntimeError, "device-side assert"):
            action()


def check_views():
    x = torch.arange(6.0, device=SIM1)
    view, storage = x.view(2, 3).t()[1], x.untyped_storage()
    other = torch.empty(0, device=SIM1).set_(storage, 1, (2,), (3,))
    view.zero_()
    assert other.tolist() == [0, 0] and view.untyped_storage() is storage and storage.device == SIM1
    assert simdevice.stats().held == 24 and x._version == 1
    x.resize_(100)[1] = 7
    assert view[0] == 7 and simdevice.stats().held == 400
    assert torch.add(view, 1, out=torch.empty(0, device=SIM1)).tolist() == [8, 1]
    storage.resize_(0)
    assert simdevice.stats().held == 0 and other.set_().device == SIM1
    with raises(RuntimeError, "different device"):
        other.set_(torch.ones(1).untyped_storage())


def check_copies():
    def saved(obj, map_location=None, **options):
        torch.save(obj, file := io.BytesIO(), **options)
        return torch.load(io.BytesIO(file.getvalue()), map_location)

    x = torch.arange(6.0, device=SIM1)
    pair = [x, x[2:]]
    for clone, device in [
        (copy.deepcopy(pair), SIM1),
        (saved(pair), SIM1),
        (saved(pair, _use_new_zipfile_serialization=False), SIM1),
        (saved(pair, "cpu"), torch.device("cpu")),
        (saved(pair, {"sim:1": "sim:0"}), SIM0),
    ]:
        same(clone, pair)
        assert clone[0].device == device and clone[1].data_ptr() == clone[0].data_ptr() + 8 != pair[1].data_ptr()
    assert saved(torch.ones(2), "sim:1").device == SIM1
    model = convnet()[0].to(SIM1)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        same(clone.state_dict(), model.state_dict())
        assert clone[0].weight.device == SIM1
    (clone := convnet()[0]).load_state_dict(model.state_dict())
    same(clone.state_dict(), model.state_dict())


def check_traffic():
    host, x = torch.ones(100), torch.ones(100, device="sim")
    for action in (
        x.cpu,
        x.tolist,
        x.untyped_storage().cpu,
        lambda: x.to("cpu", non_blocking=True),
        lambda: host.copy_(x),
        lambda: host.untyped_storage().copy_(x.untyped_storage()),
        lambda: torch.save(x, io.BytesIO()),
        lambda: pickle.dumps(x),
    ):
        assert traffic(action) == (400, 0), (action, simdevice.stats())
    pickled = pickle.dumps(x)
    for action in (
        lambda: host.pin_memory().to("sim", non_blocking=True),
        lambda: x.copy_(host),
        lambda: torch.tensor([1.0] * 100, device="sim"),
        lambda: host.untyped_storage().to(device="sim"),
        lambda: x[torch.arange(50)],
    ):
        assert traffic(action) == (0, 400), (action, simdevice.stats())
    assert traffic(lambda: pickle.loads(pickled))[1] >= 400
    assert traffic(x[0].item) == (4, 0) and traffic(lambda: bool(x.any())) == (1, 0)
    assert traffic(lambda: (x.to(SIM1), x.double() * 2, copy.deepcopy(x))) == (0, 0)


def check_memory():
    x, y = torch.empty(100, device=SIM0), torch.empty(50, device=SIM1)
    view = x[:1]
    del x
    assert [torch.accelerator.memory_allocated(index) for index in (0, 1)] == [400, 200]
    del view, y
    assert simdevice.stats(reset=True)[2:4] == (0, 600) and simdevice.stats().peak == 0
    assert torch.accelerator.max_memory_allocated() == 400
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_allocated() == 0
    train(*convnet(), SIM0)
    gc.collect()
    assert simdevice.stats().held == 0
    os.environ["SIM_MEMORY"] = "1000"
    x = torch.empty(200, device=SIM0)
    with raises(torch.OutOfMemoryError, "out of memory"):
        x + 1
    assert x.to(SIM1).device == SIM1 and torch.accelerator.get_memory_info() == (200, 1000)


def check_processes():
    def child():
        kept.append(torch.ones(100).to("sim"))

    def late_child():
        kept.clear()
        with raises(RuntimeError, "forked subprocess"):
            child()

    kept = []
    join(pid := fork(child))
    assert simdevice.stats(pid, reset=True) == (0, 400, 400, 400, 400) and simdevice.stats(pid).to_device == 0
    child()
    join(pid := fork(late_child))
    assert simdevice.stats().held == 400 and simdevice.stats(pid) == (0, 0, 0, 0, 0)


def check_errors_and_interrupts():
    model, inputs = (each.to(SIM1) for each in convnet())
    (output := model(inputs)).register_hook(lambda _: 1 / 0)
    with raises(ZeroDivisionError, ""):
        output.sum().backward()
    del output
    model(inputs).sum().backward()
    held = simdevice.stats().held
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    for step in range(100):
        with raises(KeyboardInterrupt, ""):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001 + step / 10000)
            for _ in range(100):
                model(inputs).sum().backward()
    model(inputs).sum().backward()
    gc.collect()
    assert simdevice.stats().held == held, (simdevice.stats(), held)


def check_ddp():
    def run(rank):
        torch.accelerator.set_device_index(rank)
        device, store = torch.device("sim", rank), f"file://{os.environ['SIM_STATS_DIR']}/store"
        dist.init_process_group(init_method=store, rank=rank, world_size=2)
        torch.manual_seed(rank)
        (model, inputs), ddp = convnet(), nn.parallel.DistributedDataParallel
        found = train(model, inputs, device, lambda model: ddp(model, [device]))
        same(found, expected := train(model, inputs, "cpu", ddp))
        same(train(model, inputs, device, lambda model: ddp(model, gradient_as_bucket_view=True)), expected)
        net, inputs = ddp(model.to(device), [device]), inputs.to(device)
        steps = [traffic(lambda: net(inputs).sum().backward()) for _ in range(3)]
        assert steps[-1] == (0, 0), steps
        x, parts, objects = torch.full((2,), rank + 1.0, device=device), torch.empty(4, device=device), [0, 0]
        dist.all_gather(list(parts.split(2)), x)
        dist.all_reduce(x, async_op=True).wait()
        assert parts.tolist() == [1, 1, 2, 2] and x.tolist() == [3, 3]
        dist.recv(x, 0) if rank else dist.send(x + 1, 1)
        dist.broadcast(x, 1)
        dist.all_gather_object(objects, x)
        assert x.tolist() == [4, 4] and [each.device for each in objects] == [SIM0, SIM1]
        dist.barrier()

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    join(fork(run, 0), fork(run, 1))


if __name__ == "__main__":
    import torch._dynamo  # once, and not in each check that makes an optimizer

    torch.set_num_threads(1)
    failed = False
    for name, check in list(globals().items()):
        if name.startswith("check_") and any(word in name for word in sys.argv[1:] or [""]):
            began, verdict = time.monotonic(), "ok"
            with tempfile.TemporaryDirectory() as os.environ["SIM_STATS_DIR"]:
                try:
                    join(fork(check))  # each in a process that has not used the device
                except AssertionError as codes:
                    failed, verdict = True, f"FAILED {codes}"
            print(f"{name}: {verdict} ({time.monotonic() - began:.1f} s)", flush=True)
    sys.exit(failed)
