#!/bin/bash
#SBATCH --job-name=batchgen-beside-vllm
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=7
#SBATCH --time=0:40:00
#
# batchgen and vLLM in turn on one GPU. Fetch the model first. Then, in the checkout and with
# batchgen's Python on PATH:
#
#   sbatch --account A --partition P benchmarks/beside_vllm.sbatch rows.parquet \
#     --model NAME --rows 2048 --max-tokens 512 --vllm-python VLLM_ENV/bin/python

export HF_HUB_OFFLINE=1 TRITON_CACHE_DIR=/tmp/batchgen-$UID-$SLURM_JOB_ID
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python benchmarks/beside_vllm.py "$@"
