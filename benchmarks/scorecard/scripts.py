"""The public scripts, and the edits with which they run on simulated CUDA. None of their code is kept here."""

from typing import NamedTuple

COMMITS = {
    "pytorch/examples": "77f55b912142e11fcfdf5b530231fb9c52f181e8",
    "karpathy/nanoGPT": "3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
    "karpathy/makemore": "988aa59e4d8fefa526d06f3b453ad116258398d4",
    "vwxyzjn/cleanrl": "fe8d8a03c41a7ef5b523e2e354bd01c363e786bb",
    "cloneofsimo/minDiffusion": "00a3c8066d25a34d3d472ef6c87c7b6b238ea444",
    "kuangliu/pytorch-cifar": "49b7aa97b0c12fe0d4054e670403a16b6b834ddd",
    "yandex-research/rtdl-revisiting-models": "e3ed46cac38568785289d8fa16b8cfa585bde27e",
    "karpathy/ng-video-lecture": "52201428ed7b46804849dea0b3ccf0de9df1a5c3",
    "TeaPearce/Conditional_Diffusion_MNIST": "657b49854bbf844caa5580177243ae607c79339f",
    "guoyang9/NCF": "89ff06ffcd2bca6bb773b54925265c208a28d318",
}


class Script(NamedTuple):
    repository: str
    path: str
    speed: float  # of the simulated GPU, at which a host of two cores keeps it busy
    step: str  # the line after which faults are planted
    arguments: str = ""
    edits: tuple[tuple[str, str], ...] = ()
    workers: str | None = None  # the option of its DataLoader, where it reads our stand-in dataset
    is_held_out: bool = False


_NO_TENSORBOARD = ("from torch.utils.tensorboard import SummaryWriter", "from planting import Ignored as SummaryWriter")
_EXAMPLES = "pytorch/examples"
SCRIPTS = {
    "mnist": Script(_EXAMPLES, "mnist/main.py", 0.004, "optimizer.step()", workers="'num_workers': 1"),
    "vae": Script(_EXAMPLES, "vae/main.py", 0.005, "optimizer.step()", workers="'num_workers': 1"),
    "word-language-model": Script(
        _EXAMPLES,
        "word_language_model/main.py",
        0.015,
        "total_loss += loss.item()",
        "--model Transformer --accel --use-optimizer --data text",
        (("math.exp(cur_loss)", "0"),),  # Simulated kernels leave any value.
    ),
    "makemore": Script(
        "karpathy/makemore",
        "makemore.py",
        0.02,
        "optimizer.step()",
        "--device cuda --input-file text/train.txt --num-workers 1",
        (_NO_TENSORBOARD, ("step % 200 == 0", "False")),
    ),
    "ppo": Script(
        "vwxyzjn/cleanrl",
        "cleanrl/ppo.py",
        0.004,
        "optimizer.step()",
        "--num-steps 8 --update-epochs 2",
        (_NO_TENSORBOARD, ("action.cpu().numpy()", "action.cpu().numpy() % 2")),
    ),
    "cifar": Script(
        "kuangliu/pytorch-cifar",
        "main.py",
        0.15,
        "optimizer.step()",
        edits=(("from utils import progress_bar", "progress_bar = print"), ("net = SimpleDLA()", "net = ResNet18()")),
        workers="num_workers=2",
    ),
    "nanogpt": Script(
        "karpathy/nanoGPT",
        "train.py",
        0.03,
        "optimizer.zero_grad(set_to_none=True)",
        "--dataset=text --compile=False --n_layer=2 --n_head=4 --n_embd=256 --block_size=256 --batch_size=8 "
        "--gradient_accumulation_steps=1 --eval_iters=1",
    ),
    "diffusion": Script(
        "cloneofsimo/minDiffusion",
        "superminddpm.py",
        1.0,
        "optim.step()",
        edits=(("num_workers=20", "num_workers=2"),),
        workers="num_workers=2",
    ),
    "dqn": Script(
        "vwxyzjn/cleanrl",
        "cleanrl/dqn.py",
        0.0015,
        "optimizer.step()",
        "--learning-starts 10 --train-frequency 1",
        (_NO_TENSORBOARD, ("dim=1).cpu().numpy()", "dim=1).cpu().numpy() % 2")),
    ),
    "ft-transformer": Script(
        "yandex-research/rtdl-revisiting-models",
        "package/example.ipynb",
        0.025,
        "optimizer.step()",
        edits=(
            ("sklearn.datasets.fetch_california_housing()", "planting.table()"),
            ("y_true = data[part]", "y_pred = np.zeros_like(y_pred)\n    y_true = data[part]"),
        ),
    ),
    "dcgan": Script(
        _EXAMPLES,
        "dcgan/main.py",
        0.02,
        "optimizerG.step()",
        "--dataset lsun --dataroot data --accel",
        workers="workers', default=2",
        is_held_out=True,
    ),
    "lecture-gpt": Script(
        "karpathy/ng-video-lecture",
        "gpt.py",
        0.2,
        "optimizer.step()",
        edits=(("eval_iters = 200", "eval_iters = 1"), ("n_layer = 6", "n_layer = 2")),
        is_held_out=True,
    ),
    "conditional-diffusion": Script(
        "TeaPearce/Conditional_Diffusion_MNIST",
        "script.py",
        0.3,
        "optim.step()",
        edits=(("import models, transforms", "import transforms"), ("num_workers=5", "num_workers=2")),
        workers="num_workers=2",
        is_held_out=True,
    ),
    "sac": Script(
        "vwxyzjn/cleanrl",
        "cleanrl/sac_continuous_action.py",
        0.01,
        "q_optimizer.step()",
        "--env-id Pendulum-v1 --learning-starts 10",
        (_NO_TENSORBOARD, ("actions.detach().cpu().numpy()", "np.nan_to_num(actions.detach().cpu().numpy())")),
        is_held_out=True,
    ),
    "ncf": Script(
        "guoyang9/NCF",
        "main.py",
        0.005,
        "optimizer.step()",
        edits=(("from tensorboardX import SummaryWriter", ""), ("data_utils.load_all()", "planting.ratings()")),
        is_held_out=True,
    ),
}
