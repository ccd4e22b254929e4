#!/bin/bash
#SBATCH --job-name=ddp-two-nodes
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=00:10:00

# Trains on two nodes. This script runs only on the first; srun starts a torchrun on each.
set -euo pipefail
image=${PYTORCH_IMAGE:-pytorch.sif}
export OMP_NUM_THREADS=1 PYTHONNOUSERSITE=1

# They meet on the first node, at a free port that differs from job to job.
port=$((20000 + SLURM_JOB_ID % 10000))
while (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do port=$((port + 1)); done
meeting_point=$(hostname):$port
launch=(torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="$SLURM_GPUS_ON_NODE"
    --rdzv_backend=c10d --rdzv_id="$SLURM_JOB_ID" --rdzv_endpoint="$meeting_point")
srun --kill-on-bad-exit=1 apptainer exec --nv "$image" "${launch[@]}" ddp.py
