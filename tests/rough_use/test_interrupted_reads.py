"""An interrupt while a run is first read leaves a handle that is whole."""

import pytest
from cell_code import cell_text


@cell_text
def INTERRUPTED():
    global interrupted
    import signal

    def interrupted(read, *, within):
        def on_call(frame, event, _):
            if event == "call" and frame.f_code.co_name == within:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(on_call)
        with pytest.raises(KeyboardInterrupt):
            read()


def test_the_metrics_of_a_stored_run(trainer):
    trainer.run(INTERRUPTED)

    @trainer.run
    def _():
        run = launch(train, run_dir="run")
        (stored,) = nbddp.list_runs(".")
        interrupted(lambda: stored.metrics, within="read_ended")
        assert stored.metrics == run.metrics and len(run.metrics["loss"]) == 3


def test_a_live_run_is_still_followed(trainer, registry):
    trainer.run(INTERRUPTED)

    @trainer.run
    def _():
        run = launch(train, 10**9, run_dir="run", background=True)
        (live,) = nbddp.list_runs(".")
        interrupted(live.wait, within="_connect")
        run.stop()
        assert live.wait(30).status == "stopped"


def test_the_weights_of_a_background_run(trainer):
    trainer.run(INTERRUPTED)

    @trainer.run
    def _():
        run = launch(train, background=True)
        while run.status == "running":
            time.sleep(0.01)
        interrupted(lambda: run.weights, within="unpack")
        weights = run.weights
        assert run.wait().status == "finished" and same(weights, snapshot(model))
