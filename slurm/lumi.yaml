# LUMI-G. Untried there.
# From lumi-userguide and LUMI-AI-Guide in github.com/Lumi-supercomputer.
gpus-per-node: 8
gpu: mi250x
partition: standard-g
needs-account: true
# LUMI's GPU-hour is an hour of a whole module, which has two dies.
node-hour-cost: 4 GPU-hours
limits:
  - standard-g 1024 2-00:00:00
  - small-g 4 3-00:00:00
  - dev-g 32 3:00:00
sbatch:
  - --gpus-per-node={gpus}
  - --ntasks-per-node={gpus}
  - --cpus-per-task=7
  - --mem-per-gpu=60G
  - --exclusive
srun:
  # The seven cores nearest to each die, in the order of the dies. It needs whole nodes.
  - --cpu-bind=mask_cpu:0xfe000000000000,0xfe00000000000000,0xfe0000,0xfe000000,0xfe,0xfe00,0xfe00000000,0xfe0000000000
node-srun:
  - --ntasks={nodes}
  - --ntasks-per-node=1
  - --cpus-per-task={gpus*7}
  - --cpu-bind=none
setup: |
  module use /appl/local/laifs/modules
  module load lumi-aif-singularity-bindings
task-setup: |
  if ((SLURM_STEP_NUM_TASKS > SLURM_STEP_NUM_NODES)); then export ROCR_VISIBLE_DEVICES=$SLURM_LOCALID; fi
  unset HIP_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES
