# Setonix, at Pawsey. Untried there.
# From Pawsey's guide to Setonix's GPU nodes.
gpus-per-node: 8
gpu: mi250x
partition: gpu
needs-account: true
account-suffix: -gpu
# Each GPU brings its cores and memory, so the header asks for nothing else.
sbatch:
  - --gres=gpu:{gpus}
# srun inherits nothing from the header here.
srun:
  - --nodes={nodes}
  - --ntasks={tasks}
  - --cpus-per-task=8
  - --gres=gpu:{gpus}
  - --gpus-per-task=1
  - --gpu-bind=closest
node-srun:
  - --ntasks={nodes}
  - --ntasks-per-node=1
  - --cpus-per-task={gpus*8}
  - --gres=gpu:{gpus}
  - --gpus-per-task={gpus}
container-command: singularity exec --rocm
