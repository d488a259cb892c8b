"""What a stack is taken for, and where a wait leads."""

import queue
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from itwin_profile.monitor.frames import Frame
from itwin_profile.monitor.locations import classify
from itwin_profile.monitor.training_stack import TrainingStack
from tests.support.waiting import wait_until

LOOP = ("/home/me/train.py", "main", "__main__")


def site_of(*stack):
    return classify(
        [Frame(types.SimpleNamespace(co_filename=file, co_name=name), 5, module) for file, name, module in stack]
    )


def library(name, environment="/env"):
    module, function = name.split(":")
    return f"{environment}/site-packages/{module.replace('.', '/')}.py", function, module


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        ([library("torch.nn.modules.linear:forward", "/opt/mlflow/env")], "forward pass"),
        ([library("numpy.linalg:svd", "/opt/wandb/logging")], "main"),
        ([("/home/me/mlflow/datasets.py", "read", "datasets")], "read"),
        ([("/home/me/src/torch/optim/adam.py", "step", "torch.optim.adam")], "optimizer step"),
        ([library("mlflow.tracking.fluent:log_metric")], "logging"),
        (
            [library("threading:wait"), library("ray.data.iterator:_create"), library("tqdm.std:__iter__")],
            "data loading",
        ),
        ([library("ffcv.loader.epoch_iterator:__next__"), library("tqdm.std:__iter__")], "data loading"),
        ([library("unheard_of.reader:read"), library("tqdm.std:__iter__")], "data loading"),
        ([library("tqdm.std:refresh"), library("tqdm.std:__iter__")], "logging"),
        ([library("jax._src.compiler:backend_compile")], "compilation"),
        ([library("selectors:select"), library("subprocess:_communicate")], "waiting for another thread or process"),
    ],
)
def test_a_frame_goes_by_its_module_and_never_by_its_path(stack, cause):
    assert site_of(*stack, LOOP).cause == cause


class Tensor:
    """Each method gives the activity of the line that calls it."""

    def _activity(self, *arguments, **options):
        return classify([Frame.of(sys._getframe(1))]).activity

    to = cuda = cpu = item = tolist = sum = _activity

    def float(self):
        return self


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 tells only the line")
def test_the_call_that_is_running_decides_and_not_the_rest_of_its_line():
    x, torch = Tensor(), types.SimpleNamespace(float16=None)
    assert (x.float().to("cuda:0"), x.cuda(), x.cpu()) == ("copy",) * 3
    assert (x.item(), x.sum(), x.tolist(), x.to(torch.float16)) == ("gpu_wait", "host", "host", "host")


@contextmanager
def running(*functions):
    """Each function gets a test of whether to go on. Yields the stack of the first."""
    is_over = threading.Event()
    threads = [threading.Thread(target=function, args=(is_over,), daemon=True) for function in functions]
    for thread in threads:
        thread.start()
    yield TrainingStack(threads[0].ident)
    is_over.set()
    for thread in threads:
        thread.join()


def work(is_over):
    while not is_over.is_set():
        sum(range(1000))


def bystander(is_over):
    while not is_over.is_set():
        sum(range(1000))


def leads_to(stack, function):
    lines = {f"test_stacks.py:{line}" for _, _, line in function.__code__.co_lines()}
    return wait_until(lambda: stack.site().inside in lines, f"a line of {function.__name__}")


def test_a_wait_for_a_queue_leads_to_the_thread_that_fills_it():
    batches = queue.Queue()

    def produce(is_over):
        work(is_over)
        batches.put(1)

    with running(lambda is_over: batches.get(), bystander, produce) as stack:
        assert leads_to(stack, work)
        assert {stack.site().cause for _ in range(20)} == {"work on another thread"}


def test_a_wait_for_a_future_leads_to_the_pool():
    with (
        ThreadPoolExecutor(1) as pool,
        running(lambda is_over: pool.submit(work, is_over).result(), bystander) as stack,
    ):
        assert leads_to(stack, work)


def test_a_wait_that_could_be_for_either_of_two_threads_names_neither():
    with running(lambda is_over: is_over.wait(), work, bystander) as stack:
        wait_until(lambda: stack.site().activity == "wait", "the wait")
        assert {stack.site().activity for _ in range(20)} == {"wait"}
