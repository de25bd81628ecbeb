#!/bin/bash
#SBATCH --job-name=tensorferry
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --propagate=NONE

# Runs a command once on each node, each with a private broker: sbatch job.sbatch python train.py
# The brokers are node-0, node-1 and so on, and FERRY_BROKER tells a command its own. Submit it from
# a folder that all nodes share. A pool takes a quarter of the job's --mem, or FERRYD_POOL_HOST_SIZE.
# --propagate=NONE keeps the login node's low memlock limit away from the job.
set -euo pipefail

(($#)) || {
    echo "usage: sbatch job.sbatch COMMAND..." >&2
    exit 2
}

shared=$(mktemp -d "$SLURM_SUBMIT_DIR/.tensorferry-$SLURM_JOB_ID-XXXXXX")
trap 'rm -r "$shared"' EXIT
(umask 077 && head -c 32 /dev/urandom >"$shared/key")

srun --kill-on-bad-exit=1 --propagate=NONE ferry run --key-file "$shared/key" -- "$@"
