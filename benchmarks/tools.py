"""Each tool around one call of `work`, set up as its own documentation suggests. Each returns joules, or None.

A tool is a generator: what comes before its first `yield` is set-up, and is not timed. It yields the
call to time, and then the energy that it reported.
"""

import os
import threading
import time


def _active_run():
    import mlflow

    mlflow.set_experiment("benchmark")
    return mlflow, mlflow.start_run().info.run_id


def _logged(mlflow, run_id, key):
    return mlflow.MlflowClient().get_metric_history(run_id, key)


def itwin_profile(work):
    from itwin_profile import measure_gpu_utilization

    mlflow, run_id = _active_run()
    yield measure_gpu_utilization(work)
    yield max((point.value for point in _logged(mlflow, run_id, "gpu_energy_J")), default=None)


def itwin_profile_on_sqlite(work):
    os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
    yield from itwin_profile(work)


def itwinai(work):
    import mlflow
    from itwinai.loggers import MLFlowLogger
    from itwinai.torch.distributed import NonDistributedStrategy
    from itwinai.torch.monitoring.monitoring import measure_gpu_utilization

    class Trainer:
        measure_gpu_data, strategy = True, NonDistributedStrategy()
        logger = MLFlowLogger(experiment_name="benchmark", tracking_uri=os.environ["MLFLOW_TRACKING_URI"])

        @measure_gpu_utilization
        def train(self):
            work()

    trainer = Trainer()
    trainer.strategy.init()
    trainer.logger.create_logger_context()
    trainer.mlflow_worker_run_id, trainer.mlflow_train_run_id = mlflow.active_run().info.run_id, ""
    yield trainer.train
    # As its scalability report does: the sum of the power, times the interval of 1 s.
    yield sum(point.value for point in _logged(mlflow, trainer.mlflow_worker_run_id, "gpu_power_W")) or None


def mlflow_system_metrics(work):
    import mlflow

    mlflow.set_experiment("benchmark")
    mlflow.set_system_metrics_sampling_interval(1)  # Its default of 10 s would see little of these jobs.
    run_id = mlflow.MlflowClient().create_run(mlflow.get_experiment_by_name("benchmark").experiment_id).info.run_id
    seconds = []

    def call():
        with mlflow.start_run(run_id, log_system_metrics=True):
            started_at = time.monotonic()
            work()
            seconds.append(time.monotonic() - started_at)

    yield call
    # It reports no energy. This is what its user can do: mean power times duration.
    powers = [point.value for point in _logged(mlflow, run_id, "system/gpu_0_power_usage_watts")]
    yield sum(powers) / len(powers) * seconds[0] if powers else None


def zeus(work):
    from zeus.monitor import ZeusMonitor

    monitor, results = ZeusMonitor(gpu_indices=[0], cpu_indices=[], sync_execution_with="torch"), []

    def call():
        monitor.begin_window("train", sync_execution=False)  # torch cannot see the simulated board.
        work()
        results.append(monitor.end_window("train", sync_execution=False))

    yield call
    yield results[0].total_energy


def codecarbon(work):
    from codecarbon import OfflineEmissionsTracker

    tracker = OfflineEmissionsTracker(country_iso_code="CHE", log_level="error")

    def call():
        tracker.start()
        work()
        tracker.stop()

    yield call
    yield tracker.final_emissions_data.gpu_energy * 3.6e6


def nvitop(work):
    from nvitop import Device, ResourceMetricCollector

    collector, results = ResourceMetricCollector(devices=Device.all(), interval=1.0), {}

    def call():
        with collector("train"):
            work()
            results.update(collector.collect())

    yield call
    mean_W = next((value for key, value in results.items() if key.endswith("gpu:0/power_usage (W)/mean")), None)
    yield mean_W and mean_W * results["train/duration (s)"]


def bare_loop(work):
    """The least that any sampler can cost: a thread that reads three sensors ten times a second, and keeps nothing."""
    import pynvml

    pynvml.nvmlInit()
    handle, has_ended = pynvml.nvmlDeviceGetHandleByIndex(0), threading.Event()

    def read():
        while not has_ended.wait(0.1):
            pynvml.nvmlDeviceGetPowerUsage(handle)
            pynvml.nvmlDeviceGetUtilizationRates(handle)
            pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)

    def call():
        threading.Thread(target=read, daemon=True).start()
        work()
        has_ended.set()

    yield call
    yield None


TOOLS = {
    tool.__name__: tool
    for tool in (
        itwin_profile,
        itwin_profile_on_sqlite,
        itwinai,
        mlflow_system_metrics,
        zeus,
        codecarbon,
        nvitop,
        bare_loop,
    )
}
