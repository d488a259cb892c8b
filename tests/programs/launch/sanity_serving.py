"""Runs a script with `sanity_serving` and a runner of its own: sanity_serving.py SCRIPT"""

import sys

from scripted import tell

from itwin_profile.launch import NodeRunner, ScriptError, TrainerScript


class Runner(NodeRunner):
    def on_before_run(self):
        self.env["FROM_RUNNER"] = f"node {self.node.node_rank}"

    def on_after_run(self):
        tell(torchrun=self.exit_code)


arguments = "fit --trainer.accelerator cpu --trainer.max_epochs 1 --trainer.devices 3"
script = TrainerScript(
    sys.argv[1], arguments, env={"EXTRA": 5}, sanity_serving=True, script_runner=Runner, offline=True
)
try:
    script.run()
except ScriptError as error:
    tell(error=str(error), finished=script.has_finished, paths=script.best_model_paths)
