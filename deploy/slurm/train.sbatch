#!/usr/bin/env bash
# Usage: sbatch [SBATCH_OPTION]... train.sbatch JOB_DIR [CONFIG] [DSRUN_OPTION]... [SCRIPT.py ... | -- COMMAND...]
#
#     submit --nodes=4 --gpus-per-node=8 train.sbatch job train.py --learning_rate 1e-4
#
# Trains with a shard and a worker on each GPU. The worker is SCRIPT.py, COMMAND or dsworker, and the head runs on
# the first node. Before the time limit, the job is saved and queued again. All nodes must see JOB_DIR, and
# have dsparam on their PATH. Copy this file, and put your partition, account and resources in it.
# Workers are named after their node's number, so a stream finds its saved position on other hosts too.
# `submit` is sbatch with CPUs and memory for each GPU. With plain sbatch, ask for those yourself.
#
#SBATCH --job-name=dsparam
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
##SBATCH --gpus-per-node=8
##SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Leave time for a checkpoint. With B:, only this script gets the signal.
#SBATCH --signal=B:USR1@300
set -euo pipefail

if (($# < 2)) || [[ -z ${SLURM_JOB_ID-} ]]; then
    echo "Usage: sbatch [SBATCH_OPTION]... train.sbatch JOB_DIR [CONFIG] [DSRUN_ARGUMENT]..." >&2
    exit 2
fi
job_dir=$1
shift
[[ $1 == -* || $1 == *.py ]] || set -- --config "$@"

# The address by which Slurm reaches the first node, or its name if PrivateData=nodes hides that. Debian gives a
# host's own name to 127.0.1.1, which is no use to others; the head then listens everywhere. A --listen among
# your options wins.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(sinfo --all --noheader --Node --nodes="$first" --format=%o 2>/dev/null | sed -n 1p) || true
useless='^$|^127\.0\.1\.1 '
[[ -n $address ]] || address=$first useless='^$|^127\.'
[[ ! $(getent ahostsv4 "$address") =~ $useless ]] || address=0.0.0.0

# A job that cannot be saved would only lose the same work again, so it is left to run out.
save_and_requeue() {
    [[ ! -e $job_dir/status.json ]] || return 0 # It has ended.
    echo "The time limit is near: saving the job, to queue it again." >&2
    dsctl --job-dir "$job_dir" checkpoint >&2 || return 0
    scontrol requeue "$SLURM_JOB_ID" || echo "Submit it again to resume." >&2
}
trap save_and_requeue USR1
trap : TERM # Every process gets it, and the head saves before it exits.

# One task has all of a node's share. MPI's variables would send frameworks looking for torch.distributed.
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --whole --cpu-bind=none --mpi=none --kill-on-bad-exit \
    dsrun --job-dir "$job_dir" --nodes "$SLURM_JOB_NUM_NODES" --listen "$address:0" \
    --run "$SLURM_JOB_ID.${SLURM_RESTART_COUNT-0}" "$@" &

# In the background, since bash runs a trap only between commands. A trap also cuts `wait` short.
until wait $! || ! kill -0 $! 2>/dev/null; do :; done
wait $!
