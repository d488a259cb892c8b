"""Try a two-node job on this machine, check that the model can be served, and find its best checkpoint.

python examples/trainer_script.py
"""

from pathlib import Path

from itwin_profile.launch import TrainerScript

script = Path(__file__).with_name("stock_lightning.py")
job = TrainerScript(script, "--epochs 2", num_nodes=2, nproc_per_node=1, sanity_serving=True).run()
print(f"best {job.monitor}: {job.best_model_score}")
print(f"checkpoint: {job.best_model_path}")
print(f"recording: {job.job_folder}")
