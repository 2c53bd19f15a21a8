# Frontier, at OLCF. Untried there.
# From the Frontier user guide and "PyTorch on Frontier" in github.com/olcf/olcf-user-docs.
gpus-per-node: 8
gpu: mi250x
partition: batch
needs-account: true
offline: true
srun:
  - --nodes={nodes}
  - --ntasks={tasks}
  - --cpus-per-task=7
  - --gpus-per-task=1
  - --gpu-bind=closest
node-srun:
  - --ntasks={nodes}
  - --ntasks-per-node=1
  - --cpus-per-task={gpus*7}
  - --gpus-per-task={gpus}
setup: |
  module load PrgEnv-gnu/8.7.0 cpe/26.03 rocm/7.1.1 craype-accel-amd-gfx90a
  export LD_LIBRARY_PATH=$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH
container-command: apptainer exec --rocm
