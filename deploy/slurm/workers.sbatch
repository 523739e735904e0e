#!/usr/bin/env bash
# Usage: sbatch [SBATCH_OPTION]... workers.sbatch JOB_DIR [DSRUN_OPTION]... [SCRIPT.py ... | -- COMMAND...]
#
#     submit --qos=preemptible --gpus-per-node=4 workers.sbatch job train.py --learning_rate 1e-4
#
# Adds a worker on each GPU to the job that train.sbatch is running in JOB_DIR. Cancel or preempt it at any
# time: the job goes on, and other workers run what these had not committed.
# `submit` is sbatch with CPUs and memory for each GPU. With plain sbatch, ask for those yourself.
#
#SBATCH --job-name=dsparam-workers
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
##SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 1)) || [[ -z ${SLURM_JOB_ID-} ]]; then
    echo "Usage: sbatch [SBATCH_OPTION]... workers.sbatch JOB_DIR [DSRUN_ARGUMENT]..." >&2
    exit 2
fi

srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --cpu-bind=none --mpi=none --kill-on-bad-exit=0 \
    dsrun --join --job-dir "$@"
