#!/usr/bin/env bash
# sbatch cluster/slurm/job.sbatch JOB.yaml [--jobs 4 --cores 16 --memory 32GB --interface ib0]
# Run it in the clone, with Bochner's environment active. This allocation holds the scheduler and the job's driver.
#SBATCH --job-name=bochner
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

driver="${BOCHNER_DRIVER:-cluster/slurm/driver.py}"
exec "python$(cat "$(dirname "$driver")/../../.python-version")" "$driver" "$@"
