"""How nodes are planned, and which arguments are refused."""

import pytest

from itwin_profile.errors import ConfigError
from itwin_profile.launch import Node, TrainerScript
from itwin_profile.launch.nodes import first_host, plan_nodes


def test_defaults_come_from_slurm():
    slurm = {"SLURM_JOB_ID": "120034", "SLURM_NNODES": "3", "SLURM_NODEID": "2", "SLURM_JOB_NODELIST": "g[07-08,11]"}
    assert plan_nodes(None, None, 4, None, None, slurm) == [Node(2, 3, 4, "g07", 15034)]
    assert plan_nodes(2, 1, 4, "head", 99, slurm) == [Node(1, 2, 4, "head", 99)]
    assert plan_nodes(1, None, 4, None, 99, slurm) == [Node(0, 1, 4, "127.0.0.1", 99)]
    assert [node.node_rank for node in plan_nodes(2, None, 1, None, None, {**slurm, "SLURM_NNODES": "1"})] == [0, 1]
    assert [first_host(hosts) for hosts in ("a,b", "r[1-2]n[03,05],x", "x1,g[1-2]")] == ["a", "r1n03", "x1"]
    with pytest.raises(ConfigError, match="start this with `srun"):
        plan_nodes(None, None, 4, None, None, {**slurm, "ENVIRONMENT": "BATCH"})


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"num_nodes": 0}, "num_nodes must be"),
        ({"nproc_per_node": "4"}, "nproc_per_node must be"),
        ({"node_rank": 1}, "node_rank must be a whole number from 0 to 0"),
        ({"num_nodes": 2, "node_rank": -1}, "node_rank must be"),
        ({"num_nodes": 2, "node_rank": 1}, "needs master_addr"),
        ({"num_nodes": 2, "master_addr": "head"}, "give node_rank"),
        ({"master_port": 70000}, "master_port must be"),
        ({"script_args": "--name 'open"}, "No closing quotation"),
        ({"script_runner": object}, "subclass of NodeRunner"),
        ({"probing_intervall": 1}, "Did you mean"),
    ],
)
def test_trainer_script_refuses_bad_arguments_at_once(options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        TrainerScript(__file__, env={"CUDA_VISIBLE_DEVICES": ""}, **options)
