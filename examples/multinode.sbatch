#!/bin/bash
# An unmodified script on two nodes of four GPUs:
#
#     export MLFLOW_TRACKING_URI=http://tracker:5000    # without a server, the job only records
#     sbatch examples/multinode.sbatch examples/stock_lightning.py --epochs 10
#
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=01:00:00

# One task per node starts torchrun. The node count, node rank, address and port come from Slurm.
srun --kill-on-bad-exit itwin-profile run --nproc-per-node "$SLURM_GPUS_ON_NODE" "$@"
