# Frontier, at OLCF. Untried there.
# From the Frontier user guide and "PyTorch on Frontier" in github.com/olcf/olcf-user-docs.
gpus-per-node: 8
partition: batch
needs-account: true
offline: true
srun:
  - --nodes={nodes}
  - --ntasks={tasks}
  - --cpus-per-task=7
  - --gpus-per-task=1
  - --gpu-bind=closest
setup: |
  module load PrgEnv-gnu/8.7.0 cpe/26.03 rocm/7.1.1 craype-accel-amd-gfx90a
  export LD_LIBRARY_PATH=$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH
container-command: apptainer exec --rocm
